// Stores the accumulators of a team of lanes straight from their registers. ROW_LANES neighbours take turns along each
// row, with a run each.

#include <Sink>
#include <Store>

#include "epilogue/partials.cuh"

// A lane's rth row lies `Rows::row(r)` below `top`, and its first run at `left`. Lanes that do not hold a total only take
// part in shuffles.
template <class Rows, class Sums> DEVICE void store_from_lanes(const Params& params, Work work, u32 top, u32 left,
                                                               bool holds_total, Sums (&sums)[Operands::BS]) {
  constexpr int RUN = Store::THREAD_RUN, RUNS = Sums::COLUMNS / RUN, AHEAD = Store::ROWS_AHEAD;
  Window window = Window(params, work).from(top, left);
  if (!holds_total) window.rows = 0;
  auto along = [](int run) { return run * RUN * Store::ROW_LANES; };
  auto runs = [&](int r, int run) {
    Window::AccumulatorRuns<RUN> runs;
#pragma unroll
    for (int i = 0; i < Operands::BS * RUN; ++i) runs[i / RUN][i % RUN] = sums[i / RUN].at(r, run * RUN + i % RUN);
    return runs;
  };
  if (Scheduling::LEAVES_PARTIALS && work.slot != WHOLE) {
#pragma unroll
    for (int i = 0; i < Sums::ROWS * RUNS; ++i)
      if (const int r = i / RUNS; Rows::row(r) < window.rows)
        Partials(params, work.slot, top + Rows::row(r), left + along(i % RUNS)).store<RUN>(runs(r, i % RUNS));
    return;
  }
  Sink sink(work);
  ArgumentRuns<RUN> above[RUNS];
#pragma unroll
  for (int run = 0; run < RUNS; ++run) window.load_arguments(above[run], 0, along(run));
#pragma unroll
  for (int first = 0; first < Sums::ROWS; first += AHEAD) {
    ArgumentRuns<RUN> arguments[AHEAD][RUNS];  // No load can pass a store, so several rows' come first.
#pragma unroll
    for (int i = 0; i < AHEAD * RUNS; ++i)
      window.load_arguments(arguments[i / RUNS][i % RUNS], Rows::row(first + i / RUNS), along(i % RUNS),
                            &above[i % RUNS]);
#pragma unroll
    for (int r = first; r < first + AHEAD; ++r) {
#pragma unroll
      for (int run = 0; run < RUNS; ++run)
        window.offer<RUN>(sink, Rows::row(r), along(run), runs(r, run), arguments[r - first][run]);
      sink.end_rows(window, Rows::row(r));
    }
  }
  sink.template end_tile<min_of(Tile::TEAM, WARP), 1>(window);
}

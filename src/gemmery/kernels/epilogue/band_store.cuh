// Stores the accumulators of a transposed product straight from registers. A warp holds bands of 16 columns by all the
// tile's rows. A thread has two adjacent columns of each band, so the warp's stores fill whole sectors.

#include <Sink>

#include "epilogue/partials.cuh"

// `accumulators.runs(band, row)` gives them for a thread's row 8 · (row / 2) + row % 2.
template <int BANDS, class Accumulators>
DEVICE void store_bands(const Params& params, const Work& work, u32 first_column, const Accumulators& accumulators) {
  constexpr int ROWS = Tile::M / 4, AHEAD = Epilogue::ARRAYS - Epilogue::OUTPUTS > 2 ? 2 : ROWS % 8 ? 2 : 8;
  const u32 top = lane() % 4 * 2, left = first_column + lane() / 4 * 2;
  const Window window = Window(params, work).from(top, left);
  auto down = [](int row) { return row / 2 * 8 + row % 2; };
  if (Scheduling::LEAVES_PARTIALS && work.slot != WHOLE) {
#pragma unroll
    for (int i = 0; i < ROWS * BANDS; ++i)
      if (const int row = i / BANDS, band = i % BANDS; down(row) < window.rows)
        Partials(params, work.slot, top + row % 2, left).store<2>(accumulators.runs(band, row), row / 2 * 8, 16 * band);
    return;
  }
  Sink sink(work);
#pragma unroll
  for (int band = 0; band < BANDS; ++band) {
    ArgumentRuns<2> above;
    window.load_arguments(above, 0, 16 * band);
#pragma unroll
    for (int first = 0; first < ROWS; first += AHEAD) {
      if (down(first) >= window.rows) break;
      ArgumentRuns<2> arguments[AHEAD];  // No load can pass a store, so several rows' come first.
#pragma unroll
      for (int i = 0; i < AHEAD; ++i) window.load_arguments(arguments[i], down(first + i), 16 * band, &above);
#pragma unroll
      for (int i = 0; i < AHEAD; ++i)
        window.offer<2>(sink, down(first + i), 16 * band, accumulators.runs(band, first + i), arguments[i]);
    }
  }
}

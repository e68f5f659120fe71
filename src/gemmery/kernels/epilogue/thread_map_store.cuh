// Stores accumulators of any layout through a thread map (thread_map.py).
//
// In each step, every warp writes a few of its rows to a compact buffer, over the pipeline's memory. Threads then pick
// up runs of adjacent accumulators, so that the epilogue's loads and stores are coalesced.

#include <Sink>
#include <Store>

#include "epilogue/origin.cuh"
#include "epilogue/partials.cuh"

// The row of a thread's first access. `group_rows` tells the real map from the compacted one.
DEVICE u32 first_row(u32 group_rows) {
  const u32 warp_index = ptx::thread() / WARP;
  return warp_index / Store::WARPS_PER_GROUP * group_rows + warp_index % Store::WARPS_PER_GROUP * Store::WARP_ROWS +
         lane() / Store::ACCESS_WIDTH;
}

// Warps that split K each have a slab of their own, and the slabs are added as they are read.
DEVICE u32 buffered(u32 slab, int product, u32 row, u32 column) {
  return ptx::shared_base() +
         (((slab * Operands::BS + product) * Store::GROUPS * Store::STEP_ROWS + row) * Store::PITCH + column) *
             sizeof(Operands::Accumulator);
}

template <class Accumulators> DEVICE void buffer_rows(const Origin& origin, Accumulators& accumulators, int step) {
  const u32 row = origin.group * Store::STEP_ROWS + origin.row, column = origin.column;
#pragma unroll
  for (int r = 0; r < Accumulators::ROWS; ++r) {
    if (Accumulators::row(r) / Store::STEP_ROWS != step) continue;
#pragma unroll
    for (int i = 0; i < Operands::BS * Accumulators::COLUMNS; i += Accumulators::RUN) {
      const int p = i / Accumulators::COLUMNS, c = i % Accumulators::COLUMNS;
      Vector<Operands::Accumulator, Accumulators::RUN> run;
#pragma unroll
      for (int e = 0; e < Accumulators::RUN; ++e) run[e] = convert<Operands::Accumulator>(accumulators.at(p, r, c + e));
      ptx::store_shared(
          buffered(origin.slab, p, row + Accumulators::row(r) % Store::STEP_ROWS, column + Accumulators::column(c)),
          run);
    }
  }
}

DEVICE Window::AccumulatorRuns<Store::VECTOR> buffered_runs(u32 row, u32 column) {
  using Run = Vector<Operands::Accumulator, Store::VECTOR>;
  Window::AccumulatorRuns<Store::VECTOR> runs;
#pragma unroll
  for (int p = 0; p < Operands::BS; ++p) {
    runs[p] = ptx::load_shared<Run>(buffered(0, p, row, column));
#pragma unroll
    for (int slab = 1; slab < Store::SLABS; ++slab) runs[p] += ptx::load_shared<Run>(buffered(slab, p, row, column));
  }
  return runs;
}

template <class Accumulators>
DEVICE void store_tile(const Params& params, const Work& work, const Origin& origin, Accumulators& accumulators) {
  const u32 row = first_row(Store::STEP_ROWS * Store::STEPS);
  const u32 column = ptx::thread() / WARP % Store::WARPS_PER_GROUP * Store::WARP_COLUMNS +
                     lane() % Store::ACCESS_WIDTH * Store::VECTOR;
  const Window window = Window(params, work).from(row, column);
  Sink sink(work);
  ArgumentRuns<Store::VECTOR> arguments[Store::COLUMN_ITERATIONS];  // A load after a store would wait on every row.
#pragma unroll
  for (int step = 0; step < Store::STEPS; ++step) {
    if (step * Store::STEP_ROWS >= work.m_end - work.m) break;
    ptx::sync_block();
    buffer_rows(origin, accumulators, step);
    ptx::sync_block();
#pragma unroll
    for (int i = 0; i < Store::ROW_ITERATIONS * Store::COLUMN_ITERATIONS; ++i) {
      const int down = i / Store::COLUMN_ITERATIONS * Store::ACCESS_ROWS;
      const int along = i % Store::COLUMN_ITERATIONS * Store::ACCESS_WIDTH * Store::VECTOR;
      const auto runs = buffered_runs(first_row(Store::STEP_ROWS) + down, column + along);
      const int below = step * Store::STEP_ROWS + down;
      if (!Scheduling::LEAVES_PARTIALS || work.slot == WHOLE) {
        auto& own = arguments[i % Store::COLUMN_ITERATIONS];
        window.load_arguments(own, below, along, below > 0 ? &own : nullptr);
        window.offer<Store::VECTOR>(sink, below, along, runs, own);
      } else if (below < window.rows) {
        Partials(params, work.slot, row + below, column + along).store<Store::VECTOR>(runs);
      }
      if ((i + 1) % Store::COLUMN_ITERATIONS == 0) sink.end_rows(window, below);
    }
  }
  ptx::sync_block();
  sink.template end_tile<WARP, Store::GROUPS * Store::WARPS_PER_GROUP>(window);
}

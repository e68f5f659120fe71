// The mma and simt mainloops' epilogue, driven by a thread map (epilogue/thread_map.py).
//
// In each step, every warp stages a few of its rows in a compact tile, over the pipeline's memory.
// Threads then pick up runs of adjacent sums, so that the functor's loads and stores are coalesced.

// The row of thread's first access. `group_rows` tells the real map from the compacted one.
DEVICE u32 first_row(u32 group_rows) {
  const u32 warp_index = ptx::thread() / WARP;
  return warp_index / Map::WARPS_PER_GROUP * group_rows +
         warp_index % Map::WARPS_PER_GROUP * Map::ROW_ITERATIONS * Map::ACCESS_ROWS + lane() / Map::ACCESS_WIDTH;
}

// Warps that split K each have a slab of their own, and the slabs are added as they are read.
DEVICE u32 staged(u32 slab, int product, u32 row, u32 column) {
  return ptx::shared_base() +
         (((slab * PRODUCTS + product) * WARPS_M * Map::STEP_ROWS + row) * STAGING_PITCH + column) * sizeof(Sum);
}

DEVICE void stage_rows(const Mainloop& mainloop, Sums& sums, int step) {
  const u32 row = mainloop.warp_m * Map::STEP_ROWS + C::row(lane(), 0);
  const u32 column = mainloop.warp_n * Mainloop::WARP_N + C::column(lane(), 0);
#pragma unroll
  for (int r = 0; r < Sums::ROWS; ++r) {
    if (Sums::row(r) / Map::STEP_ROWS != step) continue;
#pragma unroll
    for (int i = 0; i < PRODUCTS * Sums::COLUMNS; i += C::RUN) {
      const int p = i / Sums::COLUMNS, c = i % Sums::COLUMNS;
      Vector<Sum, C::RUN> run;
#pragma unroll
      for (int e = 0; e < C::RUN; ++e) run[e] = convert<Sum>(sums.at(p, r, c + e));
      ptx::store_shared(staged(mainloop.warp_k, p, row + Sums::row(r) % Map::STEP_ROWS, column + Sums::column(c)), run);
    }
  }
}

DEVICE Window::SumRuns<Map::VECTOR> staged_runs(u32 row, u32 column) {
  using Run = Vector<Sum, Map::VECTOR>;
  Window::SumRuns<Map::VECTOR> runs;
#pragma unroll
  for (int p = 0; p < PRODUCTS; ++p) {
    runs[p] = ptx::load_shared<Run>(staged(0, p, row, column));
#pragma unroll
    for (int slab = 1; slab < WARPS_K; ++slab) runs[p] += ptx::load_shared<Run>(staged(slab, p, row, column));
  }
  return runs;
}

DEVICE void store_mapped(const Params& params, const Work& work, const Mainloop& mainloop, Sums& sums) {
  const u32 row = first_row(Map::STEP_ROWS * Map::STEPS), column = lane() % Map::ACCESS_WIDTH * Map::VECTOR;
  const Window window = Window(params, work).from(row, column);
#pragma unroll
  for (int step = 0; step < Map::STEPS; ++step) {
    if (step * Map::STEP_ROWS >= work.m_end - work.m) break;
    ptx::sync_block();
    stage_rows(mainloop, sums, step);
    ptx::sync_block();
#pragma unroll
    for (int i = 0; i < Map::ROW_ITERATIONS * Map::COLUMN_ITERATIONS; ++i) {
      const int down = i / Map::COLUMN_ITERATIONS * Map::ACCESS_ROWS;
      const int along = i % Map::COLUMN_ITERATIONS * Map::ACCESS_WIDTH * Map::VECTOR;
      const auto runs = staged_runs(first_row(Map::STEP_ROWS) + down, column + along);
      const int below = step * Map::STEP_ROWS + down;
      if (!SPLITS || work.slot == WHOLE) window.apply_and_store<Map::VECTOR>(below, along, runs);
      else if (below < window.rows) Partials(params, work.slot, row + below, column + along).store<Map::VECTOR>(runs);
    }
  }
  ptx::sync_block();
}

// Adds up the partial sums of split tiles in a fixed order, then runs the epilogue, once.
//
// A team of lanes shares each run of RUN sums, so that a tile with many partials needs few round
// trips to memory. Each tile takes `blocks_per_tile` blocks for each block of its cluster.

KERNEL(Params) {
  const Split& split = params.split;
  const u32 tile = cluster() / split.blocks_per_tile, teams = WARP / split.team;
  const u32 run = (cluster() % split.blocks_per_tile * THREADS + ptx::thread()) / WARP * teams + lane() % teams;
  const int row = run / (TILE_N / RUN), column = run % (TILE_N / RUN) * RUN;
  const u32 first = span_holding(split, tile * split.tile_steps),
            last = span_holding(split, (tile + 1) * split.tile_steps - 1);
  const Partials partials(params, slot_of(split, first, tile), row, column);
  const Window window(params, batched_tile(&params.problem, params.grid, split.whole_tiles + tile));
  const bool inside = row < least(window.rows, TILE_M) && column < window.columns;
  ptx::await_previous_kernel();

  Window::SumRuns<RUN> sums = {};
  if (inside) {
#pragma unroll 8
    for (u32 partial = lane() / teams; partial <= last - first; partial += split.team)
#pragma unroll
      for (int p = 0; p < PRODUCTS; ++p)
        sums[p] +=
            ptx::load_global<Vector<Sum, RUN>>(partials.address(p, 0, 0) + partial * CLUSTER * Partials::SLOT_BYTES);
  }
  for (u32 distance = teams; distance < WARP; distance *= 2) {
    auto others = bit_cast<Vector<u32, sizeof(sums) / 4>>(sums);
#pragma unroll
    for (u32& word : others.at) word = ptx::shuffle(word, lane() ^ distance);
    sums += bit_cast<decltype(sums)>(others);
  }
  if (inside && lane() < teams) window.apply_and_store<RUN>(row, column, sums);
}

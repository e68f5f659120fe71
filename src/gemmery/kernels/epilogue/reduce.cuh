// Adds up the partial sums of split tiles in a fixed order, then runs the epilogue, once.
//
// A team of lanes shares each run of accumulators, so that a tile with many partials needs few round trips
// to memory. Each tile takes `blocks_per_tile` blocks for each block of its cluster.
//
// One kernel serves all tiles and clusters. It is compiled for tiles of one element, so `batched_tile` counts in tiles.

#include <Block>
#include <Sink>

#include "epilogue/partials.cuh"
#include "schedulers/order.cuh"
#include "schedulers/spans.cuh"

KERNEL(Params) {
  constexpr u32 RUN = Partials::RUN, IN_FLIGHT = Operands::BS * sizeof(Operands::Accumulator) > 4 ? 2 : 4;
  using Runs = Window::AccumulatorRuns<RUN>;
  const Split& split = params.split;
  const u32 blocks = split.cluster_m * split.cluster_n, teams = WARP / split.team;
  u32 part = ptx::block();
  u32 rank = divide(part, split.blocks_per_tile);
  const u32 tile = divide(rank, blocks);
  const u32 run = (part * Block::THREADS + ptx::thread()) / WARP * teams + lane() % teams;
  const u32 block = run / Partials::BLOCK_ROWS, across = ceil_div(split.tile_n, RUN);
  const int row = block / across * Partials::BLOCK_ROWS + run % Partials::BLOCK_ROWS, column = block % across * RUN;
  const u32 first = span_holding(split, tile * split.tile_steps);
  const u32 count = span_holding(split, (tile + 1) * split.tile_steps - 1) - first + 1;
  const Partials partials(params, slot_of(split, first, tile) * blocks + rank, row, column, split.tile_m, split.tile_n);

  Work work = batched_tile(&params.problem, params.grid, split.whole_tiles + tile,
                           {split.cluster_m * split.tile_m, split.cluster_n * split.tile_n});
  work.m = (work.m * split.cluster_m + rank % split.cluster_m) * split.tile_m;
  work.n = (work.n * split.cluster_n + rank / split.cluster_m) * split.tile_n;
  const Window window = Window(params, work, split.tile_n).from(row, column);
  const bool inside = row < split.tile_m && window.rows > 0 && window.columns > 0;
  ptx::await_previous_kernel();

  Runs accumulators = {};
#pragma unroll 1
  for (u32 partial = lane() / teams; inside && partial < count;) {
    Runs loaded[IN_FLIGHT] = {};
#pragma unroll
    for (u32 i = 0; i < IN_FLIGHT; ++i, partial += split.team)
      if (partial < count) loaded[i] = partials.load(partial * blocks);
#pragma unroll
    for (const Runs& runs : loaded) accumulators += runs;
  }
  for (u32 distance = teams; distance < WARP; distance *= 2) {
    auto others = bit_cast<Bits<Runs>>(accumulators);
#pragma unroll
    for (u32& word : others.at) word = ptx::shuffle(word, lane() ^ distance);
    accumulators += bit_cast<Runs>(others);
  }
  Sink sink(work);
  if (inside && lane() < teams) window.apply_and_store<RUN>(sink, 0, 0, accumulators);
}

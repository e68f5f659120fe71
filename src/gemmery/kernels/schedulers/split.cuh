// Split-K and stream-K. Clusters take the whole tiles, then the spans, and leave partial sums for
// the reduction kernel. No block ever waits for another cluster.

#include "schedulers/order.cuh"
#include "schedulers/spans.cuh"

struct TileScheduler {
  const Params& params;
  u32 item = cluster(), span = 0, step = 0, end = 0;

  DEVICE TileScheduler(const Params& params) : params(params) {}

  DEVICE bool next(Work& work) {
    const Split& split = params.split;
    if (step == end) {
      const u32 taken = item;
      if (taken >= split.whole_tiles + split.spans) return false;
      item += clusters();
      if (taken < split.whole_tiles) {
        work = batched_tile(&params.problem, params.grid, taken);
        return true;
      }
      // Neighbours take the same part of K in neighbouring tiles, so that their loads are merged.
      u32 run = taken - split.whole_tiles;
      span = divide(run, split.spans / split.run_spans);
      span += run * split.run_spans;
      step = span_begin(split, span);
      end = span_begin(split, span + 1);
    }
    const u32 tile = step / split.tile_steps, first = step % split.tile_steps;
    const u32 count = min_of(split.tile_steps - first, end - step);
    work = batched_tile(&params.problem, params.grid, split.whole_tiles + tile);
    work.k_begin = first * Tile::K;
    work.k_end = min_of<int>((first + count) * Tile::K, work.k_end);
    work.slot = slot_of(split, span, tile) * CLUSTER + ptx::block() % CLUSTER;
    step += count;
    return true;
  }
};

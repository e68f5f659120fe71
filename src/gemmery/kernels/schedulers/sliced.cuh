// A batch of outputs, each the product over its own slice of K: ragged groups of K where there are
// ends, and otherwise partitions of one size, the last of which takes the rest.

#include "schedulers/ends.cuh"
#include "schedulers/order.cuh"

struct TileScheduler {
  const Params& params;
  const bool valid = !params.ends.address || in_order(params.ends, params.length);
  u32 tile = cluster();

  DEVICE TileScheduler(const Params& params) : params(params) {}

  DEVICE int end(int slice) const {
    if (params.ends.address) return valid ? int(end_of(params.ends, slice)) : 0;
    return slice + 1 < params.ends.count ? (slice + 1) * params.partition : params.length;
  }

  DEVICE bool next(Work& work) {
    if (tile >= params.grid.tiles) return false;
    work = batched_tile(&params.problem, params.grid, tile);
    work.k_begin = end(work.batch[0] - 1);
    work.k_end = min_of(end(work.batch[0]), params.problem.k);  // That is 0 when alpha is.
    if (!valid) work.fill = Fill::INVALID;
    tile += clusters();
    return true;
  }
};

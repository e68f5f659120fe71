// Dense and batched products. Of G persistent clusters, cluster c takes tiles c, c + G, ...

#include "schedulers/order.cuh"

struct TileScheduler {
  const Params& params;
  u32 tile = cluster();

  DEVICE TileScheduler(const Params& params) : params(params) {}

  DEVICE bool next(Work& work) {
    if (tile >= params.grid.tiles) return false;
    work = batched_tile(&params.problem, params.grid, tile);
    tile += clusters();
    return true;
  }
};

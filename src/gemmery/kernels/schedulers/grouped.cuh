// A group of unrelated problems, read from a table in the workspace. In each wave of G tiles, block b
// takes the bth, or in odd waves the bth from the end: problems come by descending K, and this evens the load.
//
// The host may have listed each tile's problem. Otherwise the block searches for it.

#include "schedulers/order.cuh"
#include "schedulers/search.cuh"

struct TileScheduler {
  const Params& params;
  u32 wave = 0;
  GroupSearch search;

  DEVICE TileScheduler(const Params& params) : params(params) {}

  DEVICE const Problem* member(int index) const {
    return ptx::global_pointer<Problem>(params.group.problems + index * sizeof(Problem));
  }

  DEVICE bool next(Work& work) {
    u32 tile = wave * clusters() + (wave % 2 ? clusters() - 1 - cluster() : cluster());
    if (tile >= params.grid.tiles) return false;
    int index;
    if (params.group.visits) {
      const auto visit = ptx::load_global<Vector<u32, 2>>(params.group.visits + u64(tile) * 8);  // Problem, first tile.
      index = visit[0];
      tile -= visit[1];
    } else {
      index = search.find(tile, params.group.count, [&](int i) { return tiles_of(member(i)->m, member(i)->n); });
    }
    work = banded_tile(member(index), tile, params.grid.band.value, 0, member(index)->m);
    ++wave;
    return true;
  }
};

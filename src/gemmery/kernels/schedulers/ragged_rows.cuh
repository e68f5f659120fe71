// Groups of rows, each with its own B. The group is the batch index, along which A and the outputs
// do not move. Tiles start at their group's first row, so no cluster spans two groups.
//
// The rows past the last end form one more group, filled with zeros. If the ends are out of order,
// that group is the only one, and it marks every row as invalid.

#include "schedulers/ends.cuh"
#include "schedulers/order.cuh"
#include "schedulers/search.cuh"

struct TileScheduler {
  const Params& params;
  const bool valid = in_order(params.ends, params.problem.m);
  const int groups = valid ? params.ends.count : 0;
  u32 tile = cluster();
  GroupSearch search;

  DEVICE TileScheduler(const Params& params) : params(params) {}

  DEVICE int end(int group) const { return group < groups ? int(end_of(params.ends, group)) : params.problem.m; }

  DEVICE bool next(Work& work) {
    u32 within = tile;
    const int group =
        search.find(within, groups + 1, [&](int g) { return tiles_of(end(g) - end(g - 1), params.problem.n); });
    if (group < 0) return false;
    work = banded_tile(&params.problem, within, params.grid.band.value, end(group - 1), end(group));
    if (group < groups) {
      work.batch[0] = group;
    } else {
      work.k_end = 0;
      work.fill = valid ? Fill::ZERO : Fill::INVALID;
    }
    tile += clusters();
    return true;
  }
};

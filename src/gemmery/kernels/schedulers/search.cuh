// Finds the group that holds a tile, where tiles are numbered on through groups of any size.
//
// A warp looks at 32 groups at a time, and prefix-sums their tile counts. Tile numbers only rise,
// so over a whole kernel each group is looked at once.

#include "work.cuh"

struct GroupSearch {
  int window = -WARP;                 // The group of lane 0.
  u32 begin = 0, end = 0, total = 0;  // The tiles of this lane's group, and of all groups so far.

  // Gives the group, or -1 past the last, and turns `tile` into the tile's number within it.
  template <class Count> DEVICE int find(u32& tile, int groups, Count tiles_of) {
    while (tile >= total) {
      if (window + WARP >= groups) return -1;
      window += WARP;
      const u32 count = window + int(lane()) < groups ? tiles_of(window + lane()) : 0;
      end = count;
#pragma unroll
      for (u32 distance = 1; distance < WARP; distance *= 2) {
        const u32 before = ptx::shuffle(end, (lane() - distance) % WARP);
        if (lane() >= distance) end += before;
      }
      end += total;
      begin = end - count;
      total = ptx::shuffle(end, WARP - 1);
    }
    const int passed = ptx::count_bits(ptx::ballot(end <= tile));
    tile -= ptx::shuffle(begin, passed);
    return window + passed;
  }
};

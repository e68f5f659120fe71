// Adds up the accumulators of the warps that share a step's K, in the order of their slices.

#include "mainloops/mixed/slots.cuh"
#include "work.cuh"

// Returns whether this warp, the first of them, holds the total.
DEVICE bool add_slices(u32 math_warp, Sums (&slots)[SLOTS]) {
  if constexpr (Pipeline::SLICES == 1) return true;
  using Run = Vector<float, 4>;
  constexpr u32 RUNS = SLOTS * Tile::M / 8;
  const bool first = math_warp < WARPS_N;
  auto place = [](u32 warp, u32 run) {
    return ptx::shared_base() + Pipeline::SLICES_OFFSET +
           (((warp - WARPS_N) * RUNS + run) * WARP + lane()) * sizeof(Run);
  };
  auto own = [&](u32 run) { return &slots[run % SLOTS][run / SLOTS * 4]; };
  auto meet = [&] { ptx::sync_named(1 + math_warp % WARPS_N, Pipeline::SLICES * WARP); };
  if (!first) {
#pragma unroll
    for (u32 i = 0; i < RUNS; ++i)
      ptx::store_shared(place(math_warp, i), Run{own(i)[0], own(i)[1], own(i)[2], own(i)[3]});
  }
  meet();
  if (first) {
#pragma unroll
    for (u32 i = 0; i < RUNS * (Pipeline::SLICES - 1); ++i) {
      const auto run = ptx::load_shared<Run>(place(math_warp + (1 + i / RUNS) * WARPS_N, i % RUNS));
#pragma unroll
      for (int e = 0; e < 4; ++e) own(i % RUNS)[e] += run[e];
    }
  }
  if constexpr (!Scheduling::SPLITS_IN_CLUSTER) meet();  // The next tile uses the same memory.
  return first;
}

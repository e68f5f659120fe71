// Split-K across a cluster, over any scheduler. A cluster takes one work item, each of its blocks sums a part of K, and
// they add up their accumulators through distributed shared memory. The size of the cluster is the launch's.

#include "schedulers/order.cuh"

struct Scheduler : TileScheduler {
  bool taken = false;

  using TileScheduler::TileScheduler;

  DEVICE bool next(Work& work) {
    if (taken || !TileScheduler::next(work)) return false;
    const Steps steps(work);
    const u32 parts = cluster_blocks(), rank = ptx::block() % parts;
    auto edge = [&](u32 part) { return min_of(steps.begin(part * steps.count / parts), steps.k_end); };
    work.k_begin = edge(rank);
    work.k_end = edge(rank + 1);
    return taken = true;
  }
};

// The tile's WARPS warps must all call this, and the block's others must exit. Each TEAM of them, which a store needs
// together, goes to one block, which adds its parts in the order of K. Returns whether this warp holds the total.
//
// It knows nothing of the accumulators' layout. The parts land at the start of shared memory, over the stages.
template <class Element, u32 WARPS, u32 TEAM, class Accumulators>
DEVICE bool combine(const Params& params, u32 warp_index, Accumulators& accumulators) {
  constexpr u32 RUN = 16 / sizeof(Element), COUNT = sizeof(Accumulators) / sizeof(Element), RUNS = ceil_div(COUNT, RUN);
  constexpr u32 WARP_BYTES = RUNS * WARP * 16;
  auto values = bit_cast<Vector<Element, COUNT>>(accumulators);
  const u32 parts = cluster_blocks(), rank = ptx::block() % parts, team = warp_index / TEAM, owner = team % parts;
  const u32 barrier = ptx::shared_base() + params.exchange_barrier;
  const u32 first = ptx::shared_base() + (team / parts * TEAM + warp_index % TEAM) * parts * WARP_BYTES + 16 * lane();
  if (warp_index == 0 && ptx::elect()) {
    ptx::barrier_init(barrier, 1);
    ptx::publish_barriers();
  }
  ptx::sync_warp();  // The whole warp runs that initialisation, as racecheck sees it.
  if (warp_index == 0 && ptx::elect())
    ptx::arrive_expecting(barrier, (WARPS / TEAM + parts - 1 - rank) / parts * TEAM * parts * WARP_BYTES);
  ptx::sync_warp();
  ptx::sync_cluster<false>();  // Every block has done with its stages.
#pragma unroll
  for (u32 i = 0; i < RUNS; ++i) {
    Vector<Element, RUN> run = {};
#pragma unroll
    for (u32 e = 0; e < RUN; ++e)
      if (i * RUN + e < COUNT) run[e] = values[i * RUN + e];
    ptx::send(first + rank * WARP_BYTES + i * WARP * 16, bit_cast<Vector<u32, 4>>(run), barrier, owner);
  }
  if (owner != rank) return false;

  ptx::wait(barrier, 0);
  values = {};
#pragma unroll(RUNS > 4 ? 1 : 2)
  for (u32 part = 0; part < parts; ++part)
#pragma unroll
    for (u32 i = 0; i < RUNS; ++i) {
      const auto run = ptx::load_shared<Vector<Element, RUN>>(first + part * WARP_BYTES + i * WARP * 16);
#pragma unroll
      for (u32 e = 0; e < RUN; ++e)
        if (i * RUN + e < COUNT) values[i * RUN + e] += run[e];
    }
  accumulators = bit_cast<Accumulators>(values);
  return true;
}

// A scheduler as it is, where no other block of the cluster shares a tile's K. in_cluster.cuh is the other way.

using Scheduler = TileScheduler;

template <class Element, u32 WARPS, u32 TEAM, class Accumulators>
DEVICE bool combine(const Params&, u32, Accumulators&) {
  return true;
}

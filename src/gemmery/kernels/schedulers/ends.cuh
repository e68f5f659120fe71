// The cumulative ends of ragged groups. They are read here, on the GPU, and may hold anything.

#include "work.cuh"

// Group -1 ends at 0, so group g is always [end_of(g - 1), end_of(g)).
DEVICE i64 end_of(const Ends& ends, int group) {
  if (group < 0) return 0;
  const u64 address = ends.address + group * ends.stride;
  return ends.wide ? ptx::load_global<i64>(address) : ptx::load_global<int>(address);
}

// Whether the ends never fall, and stay within `limit`. A whole warp calls it.
DEVICE bool in_order(const Ends& ends, int limit) {
  bool wrong = false;
#pragma unroll 4
  for (int group = lane(); group < ends.count; group += WARP) {
    const i64 begin = end_of(ends, group - 1), end = end_of(ends, group);
    wrong |= end < begin || end > limit;
  }
  return !ptx::ballot(wrong);
}

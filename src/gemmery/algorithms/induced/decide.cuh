// The guard's verdict, by one warp: 1 if emulation keeps the error bound for every element, and otherwise 0.
// The first `of_a` summaries are A's, and the rest are the Bs'. docs/emulated.md proves the criterion.

#include <Block>

#include "../algorithms/induced/statistics.cuh"

DEVICE Summary merged(u64 summaries, u32 begin, u32 end) {
  Summary summary = empty_summary();
#pragma unroll 4
  for (u32 i = begin + lane(); i < end; i += WARP)
    merge(summary, ptx::load_global<Summary>(summaries + i * sizeof(Summary)));
  merge_lanes(summary);
  return summary;
}

KERNEL(Params) {
  constexpr double MARGIN = 1.01;  // For the rounding of the sums of magnitudes, and of all that follows.
  ptx::await_previous_kernel();
  const Summary a = merged(params.summaries, 0, params.of_a), b = merged(params.summaries, params.of_a, params.count);
  const bool stays_finite = a[EXPONENT] + b[EXPONENT] <= params.exponents;
  const double common = params.problem.k - a[ZEROS] - b[ZEROS];
  const double excess = (a[FLOOR] > 0 ? a[FLOOR] * b[NORM] : 0) + (b[FLOOR] > 0 ? b[FLOOR] * a[NORM] : 0);
  const double least = common > 0 ? common * exp2(-(b[ZEROS] * a[HEADROOM] + a[ZEROS] * b[HEADROOM]) / common) : 0;
  if (lane() == 0) ptx::store_global(params.flag, u32(stays_finite && MARGIN * excess <= least));
}

// From the Statistics in `problem.a`, n for each row, to the reciprocal of each row's scale in `problem.b[0]`, and to
// a Summary for each block. A block is one warp, and a lane takes a row at a time.

#include <Block>
#include <Own>

#include "../algorithms/induced/statistics.cuh"
#include "schedulers/order.cuh"

using Real = Own::Real;

DEVICE double power_of_two(int exponent) { return bit_cast<double>(u64(exponent + 1023) << 52); }
DEVICE int exponent_of(double x) { return int(bit_cast<u64>(x) >> 52) - 1023; }
// No larger than any magnitude that has this word.
DEVICE double magnitude_of(u32 word) {
  if constexpr (sizeof(Real) == 8) return bit_cast<double>(u64(word & ~1u) << 32);
  else return bit_cast<float>(word);
}

DEVICE Summary scale_row(const Params& params, const Batch& batch, int row, int& shift) {
  constexpr int FRACTION = FRACTION_BITS<Real>, BIAS = EXPONENT_BIAS<Real>;
  u32 largest = 0, below_smallest = ~0u, nonzeros = 0;
  u64 logarithms = 0;
  double magnitudes = 0, squares = 0;
#pragma unroll 16
  for (int span = 0; span < params.problem.n; ++span) {
    const auto own = ptx::load_global<Statistics<Real>>(address_of(params.problem.a, batch, row, span));
    largest = max_of(largest, own.largest), below_smallest = min_of(below_smallest, own.below_smallest);
    nonzeros += own.nonzeros, logarithms += own.logarithms;
    magnitudes += own.magnitudes, squares += own.squares;
  }
  const int exponent = int(largest >> FRACTION) - BIAS;
  if (nonzeros == 0) return empty_summary();
  if (exponent < -params.range || exponent > params.range) return {0, 0, 0, 0, UNFIT};  // Infinity and NaN too.

  if (params.norm > 0) shift = exponent_of(params.norm / sqrt(squares));
  else if (params.exponent > 0) shift = params.exponent - exponent;
  const double least = params.floor * power_of_two(-shift);
  const double floor = magnitude_of(below_smallest + 1) < least ? least : 0;
  const double mean = double(logarithms) / nonzeros / (1 << LOG_BITS);
  const double relative = exp2(min_of(BIAS - mean, 1023.0));
  const double headroom = double(largest >> (FRACTION - LOG_BITS)) / (1 << LOG_BITS) - mean;
  return {floor * relative, (magnitudes + nonzeros * floor) * relative, headroom, double(params.problem.k - nonzeros),
          double(exponent)};
}

KERNEL(Params) {
  Summary summary = empty_summary();
  ptx::await_previous_kernel();
#pragma unroll 1
  for (u32 tile = ptx::block(); tile < params.grid.tiles; tile += ptx::blocks()) {
    const Work work = batched_tile(&params.problem, params.grid, tile);
    if (const int row = work.m + lane(); row < params.problem.m) {
      int shift = 0;
      merge(summary, scale_row(params, work.batch, row, shift));
      ptx::store_global(address_of(params.problem.b[0], work.batch, row, 0), Real(power_of_two(-shift)));
    }
  }
  merge_lanes(summary);
  if (lane() == 0) ptx::store_global(params.summaries + ptx::block() * sizeof(Summary), summary);
}

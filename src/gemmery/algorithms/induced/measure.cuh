// The guard's one pass over an operand. It leaves Statistics for each `span` of each row, in `problem.b[0]`.

#include "../algorithms/induced/runs.cuh"
#include "../algorithms/induced/statistics.cuh"

KERNEL(Params) {
  constexpr int STEP = K_LANES * Runs::LENGTH, IN_FLIGHT = K_LANES > 1 ? 4 : 1;
  const Problem& problem = params.problem;
  const Work work = batched_tile(&problem, params.grid, ptx::block());
  const int row = work.m + own_row(), begin = work.n * params.span, end = min_of(begin + params.span, problem.k);
  ptx::await_previous_kernel();

  Statistics<Real> own = {0, ~0u};
#pragma unroll 1
  for (int k = begin + own_k(); k < end; k += IN_FLIGHT * STEP) {
    Run runs[IN_FLIGHT];
#pragma unroll
    for (int i = 0; i < IN_FLIGHT; ++i) runs[i] = read_run(params, work.batch, row, k + i * STEP);
#pragma unroll
    for (int i = 0; i < IN_FLIGHT * Runs::LENGTH; ++i) {
      u32 word = 0;  // Of a complex value, that of its larger part.
#pragma unroll
      for (const Real part : runs[i / Runs::LENGTH][i % Runs::LENGTH].at) {
        word = max_of(word, word_of(part));
        own.magnitudes += fabs(part);
        own.squares = fma(part, part, own.squares);
      }
      own.largest = max_of(own.largest, word);
      own.below_smallest = min_of(own.below_smallest, word - 1);
      own.nonzeros += min_of(word, 1u);
      own.logarithms += word >> (FRACTION_BITS<Real> - LOG_BITS);
    }
  }
#pragma unroll
  for (u32 distance = Runs::ROW_LANES; distance < WARP; distance *= 2) {
    const Statistics<Real> other = from_lane(own, lane() ^ distance);
    own = {max_of(own.largest, other.largest), min_of(own.below_smallest, other.below_smallest),
           own.nonzeros + other.nonzeros,      own.logarithms + other.logarithms,
           own.magnitudes + other.magnitudes,  own.squares + other.squares};
  }
  if (row < problem.m && lane() < Runs::ROW_LANES)
    ptx::store_global(address_of(problem.b[0], work.batch, row, work.n), own);
}

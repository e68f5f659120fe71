// Lays a complex operand out as a real one of twice the K, in which each real part is followed by its imaginary one.
//
// A becomes one plane of (real, imag). B becomes two, of (real, -imag) and (imag, real), whose products with that are
// the two parts of A·B. A `sign` of -1 negates the second of each pair, for an A that is read in place and conjugated.

#include <Own>

#include "../algorithms/induced/runs.cuh"

KERNEL(Params) {
  const Problem& problem = params.problem;
  const Work work = batched_tile(&problem, params.grid, ptx::block());
  const int row = work.m + own_row(), k = work.n * params.span + own_k();
  ptx::await_previous_kernel();
  if (row >= problem.m || k >= problem.k) return;

  const Run run = read_run(params, work.batch, row, k);
#pragma unroll
  for (int plane = 0; plane < Own::PLANES; ++plane) {
    Run pairs;
#pragma unroll
    for (int i = 0; i < Runs::LENGTH; ++i) {
      const Real second = plane ? run[i][0] : Own::PLANES == 2 ? -run[i][1] : run[i][1];
      pairs[i] = {run[i][plane], params.sign < 0 ? -second : second};
    }
    const u64 target = address_of(problem.b[0], work.batch, row, 2 * k) + plane * params.plane_stride;
    ptx::store_global(target, pairs);  // A run may end in its line's padding.
  }
}

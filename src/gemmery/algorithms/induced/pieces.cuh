// Scales an f32 operand's rows, and cuts each value into 16-bit pieces: its rounding, that of the rest, and so on.
//
// It writes three planes, end to end along K and padded with zeros. The hex digits of PIECES say which each holds.

#include <Own>

#include "../algorithms/induced/runs.cuh"

KERNEL(Params) {
  const Problem& problem = params.problem;
  const Work work = batched_tile(&problem, params.grid, ptx::block());
  const int row = work.m + own_row(), k = work.n * params.span + own_k();
  ptx::await_previous_kernel();
  if (row >= problem.m || k >= problem.n) return;

  auto rest = bit_cast<Vector<float, Runs::LENGTH>>(read_run(params, work.batch, row, k));
  const float scale = scale_of(problem, work.batch, row);
#pragma unroll
  for (float& value : rest.at) value *= scale;
  const u64 target = address_of(problem.b[0], work.batch, row, k);
#pragma unroll
  for (int piece = 0; piece < 3; ++piece) {
    const auto rounded = convert_all<Own::Piece>(rest);
#pragma unroll
    for (int plane = 0; plane < 3; ++plane)
      if ((Own::PIECES >> 4 * plane & 15) == piece) ptx::store_global(target + plane * params.plane_stride, rounded);
#pragma unroll
    for (int i = 0; i < Runs::LENGTH; ++i) rest[i] -= convert<float>(rounded[i]);
  }
}

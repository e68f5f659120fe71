// The packing kernel. It rewrites a matrix that a mainloop cannot take as it lies: any strides and
// alignment in; aligned lines out, along either axis, converted and mapped. Packing is quadratic
// and the product cubic. A block moves one tile, through shared memory.
//
// The source is `problem.a`, of m by k elements. The target is `problem.b[0]`, of m by n, padded with zeros.

// bf16x6 writes a float as the sum of three bf16 pieces, in six planes that lie end to end along K.
// The hex digits of PIECES say which piece each holds. Infinity and NaN go only in the last plane, where they
// meet the other operand's leading piece, and never one that may be 0.
DEVICE float piece_of(float value, int plane) {
  if (!(fabsf(value) <= 3.4028234e38f)) return plane == PLANES - 1 ? value : 0;
  // The leading piece is clamped to the largest bf16, or it could round up to infinity.
  float piece = convert<float>(convert<bf16>(least(most(value, -3.3895314e38f), 3.3895314e38f)));
  for (int i = 0; i < (PIECES >> 4 * plane & 15); ++i) piece = convert<float>(convert<bf16>(value -= piece));
  return piece;
}

KERNEL(Params) {
  using Run = Vector<A::Element, STORE_VECTOR>;
  constexpr u32 ACROSS = (A::K_MAJOR ? TILE_K : TILE_M) / STORE_VECTOR;
  const Problem& problem = params.problem;
  const Work work = batched_tile(&problem, params.grid, ptx::block());
  const int k = work.n;
  ptx::await_previous_kernel();

  Copier<A, THREADS>(problem.a, work.batch, work.m, problem.m)
      .copy(params.numbers, ptx::shared_base(), 0, k, least(problem.k - k, TILE_K));
  ptx::commit_copies();
  ptx::wait_copies<0>();
  ptx::sync_block();

#pragma unroll
  for (u32 first = 0; first < TILE_M * TILE_K / STORE_VECTOR; first += THREADS) {
    const u32 line = (first + ptx::thread()) / ACROSS, along = (first + ptx::thread()) % ACROSS * STORE_VECTOR;
    const int row = A::K_MAJOR ? line : along, column = A::K_MAJOR ? along : line;
    if (work.m + row >= problem.m || k + column >= problem.n) continue;  // A run may end in its line's padding.
    const Run run = ptx::load_shared<Run>(ptx::shared_base() + tile_offset<A>(row, column));
    const u64 target = address_of(problem.b[0], work.batch, work.m + row, k + column);
    if constexpr (PLANES == 1) {
      ptx::store_global(target, run);
    } else {
#pragma unroll
      for (int plane = 0; plane < PLANES; ++plane) {
        Vector<float, STORE_VECTOR> pieces;
#pragma unroll
        for (int e = 0; e < STORE_VECTOR; ++e) pieces[e] = piece_of(convert<float>(run[e]), plane);
        ptx::store_global(target + plane * params.plane_stride, convert_all<bf16>(pieces));
      }
    }
  }
}

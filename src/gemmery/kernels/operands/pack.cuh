// The packing kernel. It rewrites a matrix that a mainloop cannot take as it lies: any strides and
// alignment in; aligned lines out, along either axis, gathered, converted and mapped. Packing is quadratic
// and the product cubic. A block moves a tile at a time, through shared memory.
//
// The source is `problem.a`, of m by k elements. The target is `problem.b[0]`, of m by n, padded with zeros.

#include <A>
#include <Block>
#include <Writer>

#include "operands/copy.cuh"
#include "schedulers/order.cuh"

DEVICE void move_tile(const Params& params, u32 tile) {
  using Run = Vector<A::Element, Writer::VECTOR>;
  constexpr u32 ACROSS = (A::K_MAJOR ? Tile::K : Tile::M) / Writer::VECTOR;
  const Problem& problem = params.problem;
  Work work = batched_tile(&problem, params.grid, tile);
  const int k = work.k_begin = work.n;
  ptx::await_previous_kernel();

  Copier<A, Block::THREADS>(work, 0, work.m, problem.m)
      .copy(params.numbers, ptx::shared_base(), 0, k, min_of(problem.k - k, Tile::K));
  ptx::commit_copies();
  ptx::wait_copies<0>();
  ptx::sync_block();

#pragma unroll
  for (u32 first = 0; first < Tile::M * Tile::K / Writer::VECTOR; first += Block::THREADS) {
    const u32 line = (first + ptx::thread()) / ACROSS, along = (first + ptx::thread()) % ACROSS * Writer::VECTOR;
    const int row = A::K_MAJOR ? line : along, column = A::K_MAJOR ? along : line;
    if (work.m + row >= problem.m || k + column >= problem.n) continue;  // A run may end in its line's padding.
    const Run run = ptx::load_shared<Run>(ptx::shared_base() + tile_offset<A>(row, column));
    write_run(params, address_of(problem.b[0], work.batch, work.m + row, k + column), run);
  }
}

KERNEL(Params) {
#pragma unroll 1
  for (u32 tile = ptx::block(); tile < params.grid.tiles; tile += ptx::blocks()) {
    move_tile(params, tile);
    ptx::sync_block();
  }
}

// Quantises a matrix of any layout, in regions of rows by columns that each have one scale.
//
// A team of TEAM threads, a warp or a block, holds a region in registers. A thread that meets NaN, infinity or an
// extreme scale reads its share again, and so does one that reads f64.

#include "operands/quantize.cuh"

using Pass = Quantizing::First;
constexpr int TEAM = Quantizing::TEAM, VECTOR = Quantizing::VECTOR, HELD = Quantizing::HELD;
constexpr bool HOLDS = SAME<Compute, float>;

DEVICE u32 team_maximum(u32 value) {
  value = warp_maximum(value);
  if constexpr (TEAM > WARP) {
    if (lane() == 0) ptx::store_shared(ptx::shared_base() + ptx::thread() / WARP * 4, value);
    ptx::sync_block();
    const auto of_warps = ptx::load_shared<Vector<u32, TEAM / WARP>>(ptx::shared_base());
#pragma unroll
    for (u32 each : of_warps.at) value = max_of(value, each);
  }
  return value;
}

KERNEL(Params) {
  const Problem& problem = params.problem;
  const u32 region = ptx::block() * (Block::THREADS / TEAM) + ptx::thread() / TEAM, member = ptx::thread() % TEAM;
  if (TEAM == WARP && region >= params.grid.tiles) return;
  const Work work = piece_at<Pass>(params, region);
  const int top = work.m * params.rows, left = work.n * params.columns.value;
  const u32 rows = min_of(params.rows, problem.m - top), columns = min_of<u32>(params.columns.value, problem.n - left);
  const u64 source = address_of(problem.a, work.batch, top, left);
  u64 target = address_of(problem.b[0], work.batch, top, left);

  auto place = [&](int i) -> Size {
    u32 column = (member + i * TEAM) * VECTOR;
    const u32 row = Quantizing::ONE_ROW ? 0 : divide(column, params.columns);
    return {row, column};
  };
  auto is_inside = [&](int i) { return place(i).m < rows && place(i).n < columns; };
  auto offset = [&](const Matrix& matrix, int size, int i) {
    return place(i).m * matrix.row_stride + place(i).n * (VECTOR > 1 ? size : matrix.column_stride);
  };
  auto load = [&](int i) { return Run<VECTOR>::load(source + offset(problem.a, sizeof(Source), i), is_inside(i)); };
  auto store = [&](int i, auto values) { ptx::store_global(target + offset(problem.b[0], 1, i), values); };
  ptx::await_previous_kernel();

  Run<VECTOR> held[HELD];
  u32 largest = INFINITY_BITS, block_row = top, block_column = left;
  float scale = given_scale<Pass, 0>(params, work.batch, divide(block_row, params.block_rows),
                                     divide(block_column, params.block_columns));
  if constexpr (HOLDS) {
#pragma unroll
    for (int i = 0; i < HELD; ++i) held[i] = load(i);
    u32 word = 0;
#pragma unroll
    for (int i = 0; i < HELD; ++i) word = Run<VECTOR>::larger(word, held[i].largest_word());
    largest = Run<VECTOR>::magnitude(word);
  }
  if constexpr (Pass::FINDS) {
    u32 need = Pass::COMBINES ? largest : largest < INFINITY_BITS ? need_of<Target>(bit_cast<float>(largest)) : 0;
    if (!Pass::COMBINES && largest >= INFINITY_BITS) {
      Compute found = 0;
#pragma unroll 2
      for (int i = 0; i < HELD; ++i) {
        const auto run = load(i);
#pragma unroll
        for (int j = 0; j < VECTOR; ++j) {
          const Compute magnitude = counted<Target, Pass::GIVEN>(run[j]);
          if (magnitude > found || magnitude != magnitude) found = magnitude;
        }
      }
      need = need_of<Target>(found);
    }
    scale = outcome<Pass>(team_maximum(need), scale);
    if (member == 0) ptx::store_global(address_of(problem.arrays[0], work.batch, work.m, work.n), scale);
  }
  if constexpr (Pass::ROUNDS) {
    ptx::pin(target);  // Otherwise it is computed again for every run.
    const auto quantizer = Quantizer::of(scale);
    if (HOLDS && quantizer.is_quick(largest)) {
#pragma unroll
      for (int i = 0; i < HELD; ++i)
        if (is_inside(i)) store(i, round_run<Target, VECTOR>([&](int j) { return quantizer.quick(held[i][j]); }));
      return;
    }
#pragma unroll 1
    for (int i = 0; i < HELD; ++i) {
      const auto run = load(i);
      Vector<Target, VECTOR> values;
#pragma unroll
      for (int j = 0; j < VECTOR; ++j) values[j] = convert<Target>(any_quotient(run[j], scale));
      if (is_inside(i)) store(i, values);
    }
  }
}

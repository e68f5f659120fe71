// The dot product of each row of x with the row of w that it picks, in f32 and in a fixed order. A warp takes one row.

#include <Block>
#include <Dots>
#include <Params>

KERNEL(Params) {
  using Run = Vector<Dots::Element, Dots::VECTOR>;
  const u32 lane = ptx::thread() % WARP, row = ptx::block() * (Block::THREADS / WARP) + ptx::thread() / WARP;
  ptx::await_previous_kernel();
  if (row >= params.rows) return;

  const i64 picked = ptx::load_global<i64>(params.picks + 8 * u64(row));
  auto run_of = [](const Strided& matrix, i64 row, u32 column) {
    return convert_all<float>(ptx::load_global<Run>(matrix.address + row * matrix.down + column * matrix.across));
  };
  float sum = 0;
#pragma unroll 4
  for (u32 column = lane * Dots::VECTOR; column < params.width; column += WARP * Dots::VECTOR) {
    const auto x = run_of(params.x, row, column), w = run_of(params.w, picked, column);
#pragma unroll
    for (int i = 0; i < Dots::VECTOR; ++i) sum = fma(x[i], w[i], sum);
  }
#pragma unroll
  for (u32 distance = 1; distance < WARP; distance *= 2)
    sum += bit_cast<float>(ptx::shuffle(bit_cast<u32>(sum), lane ^ distance));
  if (lane == 0) ptx::store_global(params.out + 4 * u64(row), sum);
}

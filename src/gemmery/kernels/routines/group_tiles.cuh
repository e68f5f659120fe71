// Cuts each group of rows into tiles, so that no tile spans two groups. A warp takes one group, and the last warp the
// rows past the last end. That one also marks the tiles that are left over.

#include <Block>
#include <Params>
#include <Tiling>

KERNEL(Params) {
  constexpr int ROWS = Tiling::ROWS;
  const int lane = ptx::thread() % WARP, group = ptx::block() * (Block::THREADS / WARP) + ptx::thread() / WARP;
  auto end_of = [&](int g) -> int {
    if (g < 0 || g == params.groups) return g < 0 ? 0 : params.rows;
    return ptx::load_global<Tiling::End>(params.ends + u64(g) * sizeof(Tiling::End));
  };
  ptx::await_previous_kernel();
  if (group > params.groups) return;

  u32 before = 0;
#pragma unroll 4
  for (int g = lane; g < group; g += WARP) before += ceil_div(end_of(g) - end_of(g - 1), ROWS);
#pragma unroll
  for (u32 distance = 1; distance < WARP; distance *= 2) before += ptx::shuffle(before, lane ^ distance);

  const bool is_rest = group == params.groups;
  const int begin = end_of(group - 1), size = end_of(group) - begin;
  const int tiles = is_rest ? params.tiles - before : ceil_div(size, ROWS);
  if (lane == 0 && !is_rest) ptx::store_global(params.padded_ends + 4 * u64(group), (before + tiles) * ROWS);
  for (int tile = lane; tile < tiles; tile += WARP) {
    const int rows = min_of(max_of(size - tile * ROWS, 0), ROWS);
    const Vector<int, 4> span = {rows ? begin + tile * ROWS : 0, rows, is_rest ? 0 : rows, 0};
    ptx::store_global(params.spans + sizeof(span) * u64(before + tile), span);
  }
}

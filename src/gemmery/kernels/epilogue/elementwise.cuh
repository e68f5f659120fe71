// The epilogue alone, for products with K = 0. A thread's tile is a few rows of one run, all loaded before any is
// stored.

#include <Block>

#include "epilogue/window.cuh"
#include "schedulers/order.cuh"

KERNEL(Params) {
  const u32 tile = ptx::block() * Block::THREADS + ptx::thread();
  const Work work = batched_tile(&params.problem, params.grid, tile);
  const Window window(params, work);
  ptx::await_previous_kernel();
  if (tile >= params.grid.tiles) return;

  ArgumentRuns<Tile::N> arguments[Tile::M];
#pragma unroll
  for (int row = 0; row < Tile::M; ++row) window.load_arguments(arguments[row], row, 0, row ? arguments : nullptr);
#pragma unroll
  for (int row = 0; row < Tile::M; ++row) {
    const auto results = window.apply<Tile::N>({}, arguments[row]);
    static_for<Epilogue::OUTPUTS>([&](auto o) {
      constexpr int O = decltype(o)::VALUE;
      window.store<O>(row, 0, convert_all<typename Array<O>::Type>(results[O]));
    });
  }
}

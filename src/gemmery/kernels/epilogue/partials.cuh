// The partial sums of split tiles, which wait in the workspace for the reduction kernel.
//
// A slot holds a tile for each product, in whole blocks of 4 rows by RUN columns. So a warp that stores
// wgmma's fragments writes whole cache lines, and the reduction reads straight through.

#include "epilogue/window.cuh"

struct Partials {
  static constexpr u32 RUN = 8, BLOCK_ROWS = 4;
  u32 across;
  u64 product_bytes, origin;

  // The reduction serves every tile size, and learns it at run time.
  DEVICE Partials(const Params& params, int slot, u32 row, u32 column, u32 tile_m = Tile::M, u32 tile_n = Tile::N)
      : across(ceil_div(tile_n, RUN)),
        product_bytes(ceil_div(tile_m, BLOCK_ROWS) * BLOCK_ROWS * across * RUN * sizeof(Operands::Accumulator)),
        origin(params.partials + slot * Operands::BS * product_bytes + offset(row, column)) {}

  DEVICE u32 offset(u32 row, u32 column) const {
    return (((row / BLOCK_ROWS * across + column / RUN) * BLOCK_ROWS + row % BLOCK_ROWS) * RUN + column % RUN) *
           sizeof(Operands::Accumulator);
  }

  // `down` and `along` count from the origin, in whole blocks.
  template <int N>
  DEVICE void store(const Window::AccumulatorRuns<N>& accumulators, u32 down = 0, u32 along = 0) const {
#pragma unroll
    for (int p = 0; p < Operands::BS; ++p)
      ptx::store_global(origin + p * product_bytes + offset(down, along), accumulators[p]);
  }

  DEVICE Window::AccumulatorRuns<RUN> load(u32 slots_on) const {
    Window::AccumulatorRuns<RUN> accumulators;
#pragma unroll
    for (int p = 0; p < Operands::BS; ++p)
      accumulators[p] =
          ptx::load_global<Vector<Operands::Accumulator, RUN>>(origin + (slots_on * Operands::BS + p) * product_bytes);
    return accumulators;
  }
};

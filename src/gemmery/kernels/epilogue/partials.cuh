// The partial sums of split tiles, which wait in the workspace for the reduction kernel.
//
// A slot holds a tile for each product, in blocks of 4 rows by RUN columns. So a warp that stores
// wgmma's fragments writes whole cache lines, and the reduction reads straight through.

struct Partials {
  static constexpr u32 RUN = 8, BLOCK_ROWS = 4, ACROSS = TILE_N / RUN;
  static constexpr u64 PRODUCT_BYTES = TILE_M * TILE_N * sizeof(Sum), SLOT_BYTES = PRODUCTS * PRODUCT_BYTES;
  u64 origin;

  static constexpr u32 offset(u32 row, u32 column) {
    return (((row / BLOCK_ROWS * ACROSS + column / RUN) * BLOCK_ROWS + row % BLOCK_ROWS) * RUN + column % RUN) *
           sizeof(Sum);
  }
  static constexpr u32 row_of(u32 run) { return run / (BLOCK_ROWS * ACROSS) * BLOCK_ROWS + run % BLOCK_ROWS; }
  static constexpr u32 column_of(u32 run) { return run / BLOCK_ROWS % ACROSS * RUN; }

  DEVICE Partials(const Params& params, int slot, u32 row, u32 column)
      : origin(params.partials + slot * SLOT_BYTES + offset(row, column)) {}

  // `down` and `across` count from the origin, in whole blocks.
  template <int N> DEVICE void store(const Window::SumRuns<N>& sums, u32 down = 0, u32 across = 0) const {
#pragma unroll
    for (int p = 0; p < PRODUCTS; ++p) ptx::store_global(origin + p * PRODUCT_BYTES + offset(down, across), sums[p]);
  }

  DEVICE Window::SumRuns<RUN> load(u32 slots_on) const {
    Window::SumRuns<RUN> sums;
#pragma unroll
    for (int p = 0; p < PRODUCTS; ++p)
      sums[p] = ptx::load_global<Vector<Sum, RUN>>(origin + slots_on * SLOT_BYTES + p * PRODUCT_BYTES);
    return sums;
  }
};

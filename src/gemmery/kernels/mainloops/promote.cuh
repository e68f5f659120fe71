// Promotion: each K step is summed by itself on the tensor cores, then scaled and added to the
// total in true f32. It keeps long sums accurate, and is where block scales apply.
//
// `Sums` is a mainloop's accumulators. A thread holds ROWS x COLUMNS of them for each product, at
// row `first_row() + row(r)` and column `first_column() + column(c)` of the tile.

template <class Sums> struct Scales {
  static constexpr int GROUPS = Sums::COLUMNS / COLUMNS_PER_SCALE;
  float of_row[Sums::ROWS], of_column[PRODUCTS][GROUPS];

  // Rows and columns past the edge take the last scale. They are never stored.
  template <class Operand> static DEVICE float load(const Work& work, int which, int mn, int mn_end, int k) {
    if constexpr (Operand::SCALE_GRAIN == 0) {
      return 1;
    } else {
      const int index = u32(least(mn, mn_end - 1)) / Operand::SCALE_GRAIN;
      return ptx::load_global<float>(
          address_of(work.problem->arrays[ARRAYS + which], work.batch, index, u32(k) / SCALE_BLOCK));
    }
  }

  DEVICE Scales(const Work& work, int first_row, int first_column, int k) {
#pragma unroll
    for (int r = 0; r < Sums::ROWS; ++r) of_row[r] = load<A>(work, 0, work.m + first_row + Sums::row(r), work.m_end, k);
#pragma unroll
    for (int p = 0; p < PRODUCTS; ++p)
#pragma unroll
      for (int g = 0; g < GROUPS; ++g)
        of_column[p][g] =
            load<B>(work, 1 + p, work.n + first_column + Sums::column(g * COLUMNS_PER_SCALE), work.problem->n, k);
  }

  DEVICE void promote(Sums& total, int p, int r, int c, float step_sum) const {
    total.at(p, r, c) = fmaf(step_sum, of_row[r] * of_column[p][c / COLUMNS_PER_SCALE], total.at(p, r, c));
  }
};

// Promotion: each K step is summed by itself on the tensor cores, then scaled and added to the
// total in true f32. It keeps long sums accurate, and is where block scales apply.
//
// `Accumulators` is a mainloop's accumulators. A thread holds ROWS x COLUMNS of them for each product, at
// row `first_row + row(r)` and column `first_column + column(c)` of the tile.

#include <Operands>
#include <A>
#include <B>
#include <Epilogue>
#include "work.cuh"

template <class Accumulators> struct Scales {
  static constexpr int GROUPS = Accumulators::COLUMNS / Accumulators::COLUMNS_PER_SCALE;
  float of_row[Accumulators::ROWS], of_column[Operands::BS][GROUPS];

  bool extreme = false;  // Whether the product of two of them may leave the range of a float.

  DEVICE void check_range() {
    if constexpr (A::SCALE_GRAIN && B::SCALE_GRAIN) {
      // From 2^-63 up to 2^65, the top two bits of the exponent differ. Scales from 2^-63 up to 2^63 pass.
      u32 moderate = ~0u;
      auto note = [&](float scale) {
        const u32 own = bit_cast<u32>(scale), larger = own + (2 << 23);
        moderate &= (own ^ own << 1) & (larger ^ larger << 1);
      };
#pragma unroll
      for (float scale : of_row) note(scale);
#pragma unroll
      for (int i = 0; i < Operands::BS * GROUPS; ++i) note(of_column[i / GROUPS][i % GROUPS]);
      extreme = !(moderate >> 30 & 1);
    }
  }

  // Calls `each(visit)`, which must call `visit(p, r, c, step_sum)` for every accumulator of this step.
  template <class Each> DEVICE void promote(Accumulators& total, Each each) const {
    if (__builtin_expect(extreme, 0)) {
      each([&](int p, int r, int c, float step_sum) {
        total.at(p, r, c) += float(double(step_sum) * of_row[r] * of_column[p][c / Accumulators::COLUMNS_PER_SCALE]);
      });
    } else {
      each([&](int p, int r, int c, float step_sum) {
        total.at(p, r, c) =
            fmaf(step_sum, of_row[r] * of_column[p][c / Accumulators::COLUMNS_PER_SCALE], total.at(p, r, c));
      });
    }
  }
};

// `which` is 0 for A and 1 + p for B number p. Rows and columns past the edge take the last scale: they are never
// stored.
template <class Operand> DEVICE u64 scale_address(const Work& work, int which, int mn, int mn_end, u32 k) {
  const Matrix& scales = work.problem->arrays[Epilogue::ARRAYS + which];
  const u64 block = address_of(scales, work.batch, 0, 0) + k / Operands::SCALE_BLOCK * scales.column_stride;
  return block + u32(min_of(mn, mn_end - 1)) / Operand::SCALE_GRAIN * scales.row_stride;
}

// For the mma and simt mainloops. Reads each step's scales one step ahead, so that their latency is hidden.
template <class Accumulators> struct ScaleReader {
  const Work& work;
  const Steps& steps;
  const int row, column;
  Scales<Accumulators> ahead;

  DEVICE ScaleReader(const Work& work, const Steps& steps, int first_row, int first_column)
      : work(work), steps(steps), row(work.m + first_row), column(work.n + first_column) {
    if (steps.count > 0) read(0);
  }

  DEVICE Scales<Accumulators> take(int step) {
    Scales<Accumulators> scales = ahead;
    scales.check_range();
    read(min_of(step + 1, steps.count - 1));
    return Operands::BLOCK_SCALED ? scales : ahead;
  }

  template <class Operand> DEVICE float load(int which, int mn, int mn_end, u32 k) const {
    if constexpr (Operand::SCALE_GRAIN == 0) return 1;
    else
      return convert<float>(
          ptx::load_global<typename Operand::Scale>(scale_address<Operand>(work, which, mn, mn_end, k)));
  }

  DEVICE void read(int step) {
#pragma unroll
    for (int r = 0; r < Accumulators::ROWS; ++r)
      ahead.of_row[r] = load<A>(0, row + Accumulators::row(r), work.m_end, steps.begin(step));
#pragma unroll
    for (int p = 0; p < Operands::BS; ++p)
#pragma unroll
      for (int g = 0; g < Scales<Accumulators>::GROUPS; ++g)
        ahead.of_column[p][g] = load<B>(1 + p, column + Accumulators::column(g * Accumulators::COLUMNS_PER_SCALE),
                                        work.problem->n, steps.begin(step));
  }
};

// Promotion: each K step is summed by itself on the tensor cores, then scaled and added to the
// total in true f32. It keeps long sums accurate, and is where block scales apply.
//
// `Accumulators` is a mainloop's accumulators. A thread holds ROWS x COLUMNS of them for each product, at
// row `first_row + row(r)` and column `first_column + column(c)` of the tile.

#include <A>
#include <B>
#include <Epilogue>
#include <Operands>

#include "work.cuh"

constexpr bool BOTH_SCALED = A::SCALE_GRAIN && B::SCALE_GRAIN;

// Tells whether the product of two of the scales that it has seen may leave the range of a float.
struct ScaleRange {
  float largest = 0;
  u32 smallest = ~0u;  // Twice the bits, less 1, so that the sign drops out and 0 counts as large.

  DEVICE void note(float scale) {
    largest = fmaxf(largest, fabsf(scale));
    smallest = min_of(smallest, 2 * bit_cast<u32>(scale) - 1);
  }

  DEVICE bool is_extreme() const { return largest > 0x1p63f || smallest < 2 * bit_cast<u32>(0x1p-63f) - 1; }
};

template <class Accumulators> struct Scales {
  static constexpr int GROUPS = Accumulators::COLUMNS / Accumulators::COLUMNS_PER_SCALE;
  float of_row[Accumulators::ROWS], of_column[Operands::BS][GROUPS];

  DEVICE bool are_extreme() const {
    ScaleRange range;
#pragma unroll
    for (float scale : of_row) range.note(scale);
#pragma unroll
    for (int i = 0; i < Operands::BS * GROUPS; ++i) range.note(of_column[i / GROUPS][i % GROUPS]);
    return BOTH_SCALED && range.is_extreme();
  }

  // Calls `each(visit)`, which must call `visit(p, r, c, step_sum)` for every accumulator of this step.
  //
  // With EXTREME, two scales whose product is out of range apply in turn. Both then lie on one side of 1, so the value
  // between them is in range if the result is. Other elements get the bits that they would get without EXTREME.
  template <bool EXTREME, class Each> DEVICE void promote(Accumulators& total, Each each) const {
    each([&](int p, int r, int c, float step_sum) {
      const float row = of_row[r], column = of_column[p][c / Accumulators::COLUMNS_PER_SCALE], both = row * column;
      const bool apart = EXTREME && !(fabsf(both) >= 0x1p-126f && fabsf(both) <= 0x1.fffffep127f);
      total.at(p, r, c) = fmaf(step_sum * (apart ? row : 1), apart ? column : both, total.at(p, r, c));
    });
  }
};

// `which` is 0 for A and 1 + p for B number p. Rows and columns past the edge take the last scale: they are never
// stored.
template <class Operand> DEVICE u64 scale_address(const Work& work, int which, int mn, int mn_end, u32 k) {
  const Matrix& scales = work.problem->arrays[Epilogue::ARRAYS + which];
  const u64 block = address_of(scales, work.batch, 0, 0) + k / Operands::SCALE_BLOCK * scales.column_stride;
  return block + u32(min_of(mn, mn_end - 1)) / Operand::SCALE_GRAIN * scales.row_stride;
}

// To shared memory, as a float. cp.async moves four bytes at least, so narrower scales go through a register.
template <class Scale> DEVICE void copy_scale(u32 to, u64 from, bool valid = true) {
  if constexpr (sizeof(Scale) == 4) ptx::copy_async<4>(to, from, valid);
  else ptx::store_shared(to, valid ? convert<float>(ptx::load_global<Scale>(from)) : 0.f);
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
    const Scales<Accumulators> scales = ahead;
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

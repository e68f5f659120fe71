// The streaming mainloop's multiplication without tensor cores: an outer product in each lane.

#include <A>
#include <B>
#include <Operands>

#include "mainloops/streaming/patch.cuh"

template <class Operand> DEVICE Operands::Accumulator value_of(const Patch<Operand>& patch, int i, int j) {
  if constexpr (IS_INTEGER<typename Operand::Source> || sizeof(typename Operand::Source) >= 4)
    return convert<Operands::Accumulator>(patch.run(i, j)[patch.within(i, j)]);
  else return convert_all<float>(patch.run(i, j))[patch.within(i, j)];
}

template <class Sum> struct SumsOf {
  static constexpr int ROWS = A::COUNT, COLUMNS = B::COUNT;
  Sum values[ROWS][COLUMNS];

  DEVICE Sum& at(int r, int c) { return values[r][c]; }

  DEVICE void add_product(const Patch<A>& a, const Patch<B>& b) {
#pragma unroll
    for (int j = 0; j < Pipeline::DEPTH; ++j)
#pragma unroll
      for (int r = 0; r < ROWS; ++r)
#pragma unroll
        for (int c = 0; c < COLUMNS; ++c) at(r, c) = multiply_add(value_of(a, r, j), value_of(b, c, j), at(r, c));
  }
};

// The simt mainloop's multiplication: an outer product in each thread's own registers.

#include <C>

#include "mainloops/multistage/fragments.cuh"

// Back and forth, so that each instruction shares an operand with the one before it.
template <class Accumulators>
DEVICE void multiply(Accumulators& accumulators, int p, const Fragments<A>& a, const Fragments<B>& b) {
#pragma unroll
  for (int c = 0; c < Accumulators::COLUMNS; ++c)
#pragma unroll
    for (int i = 0; i < Accumulators::ROWS; ++i) {
      const int r = c % 2 ? Accumulators::ROWS - 1 - i : i;
      accumulators.at(p, r, c) = multiply_add(a.tiles[r / C::ROWS][r % C::ROWS],
                                              b.tiles[c / C::COLUMNS][c % C::COLUMNS], accumulators.at(p, r, c));
    }
}

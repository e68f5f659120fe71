// The mma mainloop's multiplication: mma.sync instructions over a warp's tile.

#include <C>

#include "mainloops/multistage/fragments.cuh"

// Back and forth, so that each instruction shares an operand with the one before it.
template <class Accumulators>
DEVICE void multiply(Accumulators& accumulators, int p, const Fragments<A>& a, const Fragments<B>& b) {
#pragma unroll
  for (int n = 0; n < B::TILES; ++n)
#pragma unroll
    for (int i = 0; i < A::TILES; ++i) {
      const int m = n % 2 ? A::TILES - 1 - i : i;
      auto registers = bit_cast<C::Fragment>(accumulators.tiles[p][m][n]);
      ptx::mma(registers, a.tiles[m], b.tiles[n]);
      accumulators.tiles[p][m][n] = bit_cast<Vector<C::Element, C::VALUES>>(registers);
    }
}

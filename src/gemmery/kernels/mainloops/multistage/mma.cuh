// The mma mainloop's multiplication: mma.sync instructions over a warp's tile.

#include <C>

#include "mainloops/multistage/fragments.cuh"

// f32 stays so in shared memory and in the fragments, even where the instruction takes f64.
template <class Register, int N> DEVICE auto widened(const Vector<Register, N>& fragment) {
  if constexpr (SAME<A::Element, float> && SAME<C::Element, double>)
    return convert_all<double>(bit_cast<Vector<float, N>>(fragment));
  else return fragment;
}

// Back and forth, so that each instruction shares an operand with the one before it.
template <class Accumulators>
DEVICE void multiply(Accumulators& accumulators, int p, const Fragments<A>& a, const Fragments<B>& b) {
#pragma unroll
  for (int n = 0; n < B::TILES; ++n)
#pragma unroll
    for (int i = 0; i < A::TILES; ++i) {
      const int m = n % 2 ? A::TILES - 1 - i : i;
      auto registers = bit_cast<C::Fragment>(accumulators.tiles[p][m][n]);
      ptx::mma(registers, widened(a.tiles[m]), widened(b.tiles[n]));
      accumulators.tiles[p][m][n] = bit_cast<Vector<C::Element, C::VALUES>>(registers);
    }
}

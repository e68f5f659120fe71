// The sinks of complex results. Outputs come in pairs, a real part and then an imaginary one, which lie side by side
// and are stored together. An `Array`'s VECTOR counts such pairs. store.cuh explains the hooks.

#include "epilogue/stateless.cuh"

// A HERMITIAN one does as mirror.cuh, but conjugates the mirror image, and makes the diagonal real.
template <bool HERMITIAN> struct Pairs : Stateless {
  using Stateless::Stateless;
  static constexpr bool TRANSPOSES = HERMITIAN;
  static constexpr int LONGEST_RUN = 8;
  double held_doubles[LONGEST_RUN];
  float held_floats[LONGEST_RUN];

  template <class T> DEVICE T& held(int i) {
    if constexpr (SAME<T, double>) return held_doubles[i];
    else return held_floats[i];
  }

  template <int O, int N>
  DEVICE void take_run(const Window& window, int row, int column, const Vector<typename Array<O>::Type, N>& run) {
    using Part = typename Array<O>::Type;
    static_assert(N <= LONGEST_RUN, "the real parts wait in registers");
    Vector<Vector<Part, 2>, N> pairs;
#pragma unroll
    for (int i = 0; i < N; ++i) {
      if constexpr (O % 2) pairs[i] = {held<Part>(i), run[i]};
      else held<Part>(i) = run[i];
    }
    if constexpr (O % 2) take_pairs<O - 1>(window, row, column, pairs);
  }

  template <int O, class Pair, int N>
  static DEVICE void take_pairs(const Window& window, int row, int column, const Vector<Pair, N>& pairs) {
    constexpr int VECTOR = min_of(N, Array<O>::VECTOR);
    const int below = window.top + row - window.left - column;
    if (!HERMITIAN || below >= N) {
      const auto pieces = bit_cast<Vector<Vector<Pair, VECTOR>, N / VECTOR>>(pairs);
#pragma unroll
      for (int i = 0; i < N; i += VECTOR)
        if (window.holds<O>(row, column + i)) ptx::store_global(window.address<O>(row, column + i), pieces[i / VECTOR]);
    }
    if (!HERMITIAN || row >= window.rows) return;
    const auto& out = window.arrays[O];
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const u64 own = window.address<O>(row, column + i);
      if (i < below)
        ptx::store_global(own + (below - i) * (out.column_stride - out.row_stride), Pair{pairs[i][0], -pairs[i][1]});
      if (i <= below && below < N) ptx::store_global(own, Pair{pairs[i][0], i < below ? pairs[i][1] : 0});
    }
  }
};

using PairSink = Pairs<false>;
using HermitianSink = Pairs<true>;

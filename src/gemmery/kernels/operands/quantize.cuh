// What the two quantising kernels share. A launch makes one or two passes over `problem.a`. Pass I writes its values to
// `problem.b[I]` and its scales to `problem.arrays[2 * I]`, and reads any GIVEN ones from `problem.arrays[2 * I + 1]`.
//
// A pass that FINDS looks for its blocks' maxima. If it SETTLES, it writes their scales, and else only their needs, for
// a later pass that COMBINES them. A pass that ROUNDS writes the values.

#include <Block>
#include <Quantizing>

#include "operands/quantizer.cuh"
#include "schedulers/order.cuh"

using Source = Quantizing::Source;
using Target = Quantizing::Target;
using Compute = Quantizing::Compute;

// N adjacent values, in as few registers as they fill.
template <int N> struct Run {
  static constexpr bool IN_PAIRS = sizeof(Source) == 2 && N > 1;
  static constexpr int WORDS = IN_PAIRS ? N / 2 : N;

  Bits<Vector<Source, N>> bits;

  static DEVICE Run load(u64 address, bool inside) {
    Run run = {};
    if (inside) run.bits = ptx::load_global<Bits<Vector<Source, N>>>(address);
    return run;
  }
  DEVICE Compute operator[](int i) const { return convert_all<Compute>(bit_cast<Vector<Source, N>>(bits))[i]; }

  // A word holds the magnitudes of two 16-bit values, or of one float.
  DEVICE u32 word(int i) const {
    if constexpr (IN_PAIRS) return bits[i] & 0x7fff7fff;
    else return bit_cast<u32>(float((*this)[i])) & 0x7fffffff;
  }
  static DEVICE u32 larger(u32 a, u32 b) { return IN_PAIRS ? ptx::max_pair(a, b) : max_of(a, b); }
  DEVICE u32 largest_word() const {
    u32 largest = word(0);
#pragma unroll
    for (int i = 1; i < WORDS; ++i) largest = larger(largest, word(i));
    return largest;
  }
  // These two give the bits of a float: one of a word's magnitudes, and the larger.
  static DEVICE u32 magnitude(u32 word, int half) {
    if constexpr (IN_PAIRS) return bit_cast<u32>(convert_all<float>(bit_cast<Vector<Source, 2>>(word))[half]);
    else return word;
  }
  static DEVICE u32 magnitude(u32 word) { return max_of(magnitude(word, 0), magnitude(word, 1)); }
};

DEVICE u32 warp_maximum(u32 value) {
#pragma unroll
  for (u32 distance = 1; distance < WARP; distance *= 2) value = max_of(value, ptx::shuffle(value, lane() ^ distance));
  return value;
}

// A pass that only rounds goes backwards, since the cache holds what the kernel before it touched last.
template <class Pass> DEVICE Work piece_at(const Params& params, u32 index) {
  return batched_tile(&params.problem, params.grid, Pass::FINDS ? index : params.grid.tiles - 1 - index);
}

// Only a launch that takes a NUMBER has any.
template <class Pass, int I, class OwnParams>
DEVICE float given_scale(const OwnParams& params, const Batch& batch, int row, int column) {
  const u64 address = address_of(params.problem.arrays[2 * I + 1], batch, row, column);
  if constexpr (!Pass::GIVEN) return 1;
  else if constexpr (Pass::BY_NUMBER) return params.numbers[Quantizing::NUMBER];
  else return convert<float>(ptx::load_global<typename Pass::Given>(address));
}

// What a pass that FINDS writes for a block.
template <class Pass> DEVICE float outcome(u32 need, float given) {
  if (!Pass::SETTLES) return bit_cast<float>(need);
  return Pass::GIVEN && need <= INFINITY_BITS ? given : scale_for(need);
}

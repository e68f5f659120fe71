// What the guard knows of some of a row's elements, and of all of an operand's rows. docs/emulated.md has the
// criterion.
//
// A magnitude is held as the top word of its bits, which orders as it does, and is nearly its logarithm.

#include "work.cuh"

template <class Real> constexpr int FRACTION_BITS = sizeof(Real) == 8 ? 20 : 23;
template <class Real> constexpr int EXPONENT_BIAS = sizeof(Real) == 8 ? 1023 : 127;
constexpr int LOG_BITS = 4;  // The fraction bits that a logarithm keeps. It is never too large.

// It is 0 only for 0.
DEVICE u32 word_of(float x) { return bit_cast<u32>(x) & 0x7fffffff; }
DEVICE u32 word_of(double x) {
  const auto words = bit_cast<Vector<u32, 2>>(x);
  return (words[1] & 0x7fffffff) | (words[0] != 0);
}

template <class Sum> struct alignas(16) Statistics {
  u32 largest, below_smallest;  // The second is one less than the smallest word but 0.
  u32 nonzeros, logarithms;
  Sum magnitudes, squares;
};

// The maxima over rows. Those of the first two are relative to the geometric mean of a row's magnitudes.
enum Fact {
  FLOOR,     // What its smallest elements count as, or 0 if none lies below that.
  NORM,      // The sum of its magnitudes, counted so.
  HEADROOM,  // The logarithm of its largest magnitude over that mean.
  ZEROS,
  EXPONENT,  // Of its largest magnitude, or UNFIT.
  FACTS
};
using Summary = Vector<double, FACTS>;
constexpr double UNFIT = 1e9;

DEVICE Summary empty_summary() { return {0, 0, 0, 0, -1e4}; }
DEVICE void merge(Summary& summary, const Summary& other) {
#pragma unroll
  for (int i = 0; i < FACTS; ++i) summary[i] = max_of(summary[i], other[i]);
}

DEVICE void merge_lanes(Summary& summary) {
#pragma unroll 1
  for (u32 distance = 1; distance < WARP; distance *= 2) merge(summary, from_lane(summary, lane() ^ distance));
}

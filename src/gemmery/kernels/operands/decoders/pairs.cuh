// Arithmetic on two weights at a time, each in one half of a register, in the activations' type.

#include <Decoding>

// A thread's share of 16 weights' rows by 16 of K. Pairs alternate between its two rows.
using Fragment = Vector<u32, 4>;
using Half = Decoding::Element;
constexpr bool IS_F16 = SAME<Half, f16>;

constexpr u32 twice(u32 half) { return half * 0x10001; }
constexpr u32 power_of_two(int exponent) { return twice(IS_F16 ? (exponent + 15) << 10 : (exponent + 127) << 7); }
// Its last place is worth 1, so a small integer in its low bits is added to it.
constexpr u32 RULER = power_of_two(IS_F16 ? 10 : 7);
constexpr u32 SIGNS = twice(0x8000);

DEVICE u32 multiply_add(u32 a, u32 b, u32 c) { return ptx::fma_pair<IS_F16>(a, b, c); }
DEVICE u32 times(u32 a, u32 b) { return multiply_add(a, b, SIGNS); }
DEVICE u32 plus(u32 a, u32 b) { return multiply_add(a, power_of_two(0), b); }

using Floats = Vector<float, 2>;
DEVICE u32 pair_of(Floats values) { return bit_cast<u32>(convert_all<Half>(values)); }
template <class T = Half> DEVICE Floats floats_of(u32 pair) { return convert_all<float>(bit_cast<Vector<T, 2>>(pair)); }
DEVICE u32 scaled_pair(Floats values, float scale) { return pair_of({values[0] * scale, values[1] * scale}); }

// From shared memory or from global memory, by the type of the address.
template <class T> DEVICE T load(u32 address) { return ptx::load_shared<T>(address); }
template <class T> DEVICE T load(u64 address) { return ptx::load_global<T>(address); }

// The codes of both fp4 formats. In the lowest bits of a wider type's exponent and the highest of its mantissa, a code
// is its value times a power of two, the subnormal one included.

#include "operands/decoders/pairs.cuh"

// `placed` gives the values over 2 to this power.
template <class T> constexpr int DEFICIT = SAME<T, f16> ? 14 : 126;

template <class T> DEVICE u32 placed(u32 word, int p) {
  constexpr int AT = SAME<T, f16> ? 9 : 6;
  const int magnitude = AT - (Decoding::MAGNITUDE_BITS >> 4 * p & 15), sign = 15 - (Decoding::SIGN_BITS >> 4 * p & 15);
  if (magnitude == sign) return word << sign & (SIGNS | twice(7 << AT));
  return ptx::mask_or(magnitude < 0 ? word >> -magnitude : word << magnitude, twice(7 << AT), word << sign & SIGNS);
}

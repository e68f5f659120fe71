// The rule of gm.quantize, for its kernels and its sink: a block's scale, and the rounding of value / scale.
//
// Magnitudes and scales are compared by their bits. They are never negative, so that is their order, with NaN above
// all.

constexpr int QUANTIZED_BLOCK = 128;
constexpr u32 INFINITY_BITS = 0x7f800000;
template <class T> constexpr T MAX_FINITE = sizeof(T) == 4 ? 3.4028234663852886e38 : 1.7976931348623157e308;
template <class T> constexpr float LARGEST_VALUE = IS_INTEGER<T>       ? 127
                                                   : SAME<T, e4m3>     ? 448
                                                   : SAME<T, e4m3fnuz> ? 240
                                                                       : 57344;

// What a value counts for in its block's maximum. int8 cannot hold NaN or infinity, so they spoil the scale. Under a
// FIXED scale, infinity saturates.
template <class Target, bool FIXED = false, class T> DEVICE T counted(T value) {
  if (fabs(value) <= MAX_FINITE<T>) return fabs(value);
  return IS_INTEGER<Target> && (!FIXED || value != value) ? not_a_number() : 0;
}

// Divides by one scale, with the bits of an IEEE division.
struct alignas(8) Quantizer {
  float scale, reciprocal;

  // Outside this range, the remainder in `quick` could underflow, or a zero could lose its sign.
  static DEVICE Quantizer of(float scale) {
    return {scale, scale >= 0x1p-80f && scale <= 0x1p100f ? ptx::reciprocal(scale) : not_a_number()};
  }
  // Whether `quick` serves magnitudes up to this one, which may be infinity or NaN.
  DEVICE bool is_quick(u32 largest) const { return bit_cast<float>(largest) * reciprocal < 0x1p120f; }
  // One correction by the exact remainder rounds correctly, since the reciprocal is itself correctly rounded.
  DEVICE float quick(float value) const {
    const float estimate = value * reciprocal;
    return fmaf(fmaf(estimate, scale, -value), -reciprocal, estimate);
  }
};

// The bits of the least scale that fits a magnitude, or 0 for 0. A block takes the maximum of its parts' needs.
template <class Target, class T> DEVICE u32 need_of(T largest) {
  // The divisor is a whole number, so the remainder cannot underflow.
  constexpr Quantizer by_largest = {LARGEST_VALUE<Target>, 1 / LARGEST_VALUE<Target>};
  const float ratio = SAME<T, float> ? by_largest.quick(largest) : largest / by_largest.scale;
  return largest == 0 ? 0 : bit_cast<u32>(largest != largest ? not_a_number() : fmaxf(ratio, 0x1p-126f));
}
DEVICE float scale_for(u32 need) { return need ? bit_cast<float>(need) : 1; }

// For any value and scale, something that rounds as their quotient does. A finite value stays finite, to saturate.
// A power of two brings the scale into the quick range, so that no element takes a branch.
DEVICE float any_quotient(float value, float scale) {
  const float size = fabsf(scale);
  float shift = size < 0x1p-60f ? 0x1p90f : 1;
  shift = size > 0x1p60f ? 0x1p-90f : shift;
  // For a scale of 0, infinity or NaN, the approximate reciprocal is exact.
  const bool is_regular = (size > 0) & (size <= MAX_FINITE<float>);
  const float regular = copysignf(shift, scale), irregular = ptx::fast_reciprocal(scale), shifted = size * shift;
  const float divisor = is_regular ? shifted : 1, limit = divisor * 0x1p20f;
  const float moved = value * (is_regular ? regular : irregular);
  const float quotient = Quantizer{divisor, ptx::reciprocal(divisor)}.quick(fminf(fmaxf(moved, -limit), limit));
  return (fabsf(value) <= MAX_FINITE<float>)&(moved == moved) ? quotient : moved;
}
DEVICE double any_quotient(double value, float scale) {
  const double quotient = value / scale;
  const bool overflows = fabs(value) <= MAX_FINITE<double> && fabs(quotient) > MAX_FINITE<double>;
  return overflows ? copysign(MAX_FINITE<double>, quotient) : quotient;
}

// Rounds as `convert` does, and puts `low` in the lower byte. Both are finite, unless they may be ANY values.
template <class Target, bool ANY> DEVICE u16 round_pair(float low, float high) {
  if constexpr (IS_INTEGER<Target>) {
    // The last place of 1.5 * 2^23 is worth 1.
    auto rounded = [](float x) { return ANY && x != x ? 0 : bit_cast<u32>(fminf(fmaxf(x, -128), 127) + 0x1.8p23f); };
    return ptx::low_bytes(rounded(low), rounded(high));
  } else if constexpr (ptx::WIDENS_FP8 && SAME<Target, e4m3>) {
    auto infinity_as_nan = [](float x) { return ANY ? fmaf(x, 0, x) : x; };
    return ptx::to_fp8_pair<true>(infinity_as_nan(low), infinity_as_nan(high));
  } else if constexpr (ptx::WIDENS_FP8 && SAME<Target, e5m2>) {
    auto is_infinite = [](float x) { return ANY && fabsf(x) > MAX_FINITE<float>; };  // Its code follows the largest.
    return ptx::to_fp8_pair<false>(low, high) + is_infinite(low) + (is_infinite(high) << 8);
  } else {
    return Target::encode(low).bits | Target::encode(high).bits << 8;
  }
}

// Rounds `quotient(0)` to `quotient(N - 1)`.
template <class Target, int N, bool ANY = false, class Quotients>
DEVICE Bits<Vector<Target, N>> round_run(Quotients quotient) {
  auto pair = [&](int i) -> u32 { return round_pair<Target, ANY>(quotient(i), N > 1 ? quotient(i + 1) : 0); };
  if constexpr (N < 4) {
    return pair(0);
  } else {
    Vector<u32, N / 4> words;
#pragma unroll
    for (int i = 0; i < N; i += 4) words[i / 4] = pair(i) | pair(i + 2) << 16;
    return words;
  }
}

// The type of an output that holds an epilogue's quotients by a fixed scale.
template <class Target> struct Quotient {
  Target value;

  template <class From, int N> static DEVICE Vector<Quotient, N> round_all(const Vector<From, N>& values) {
    return bit_cast<Vector<Quotient, N>>(round_run<Target, N, true>([&](int i) { return float(values[i]); }));
  }
};
template <class Target> constexpr bool ROUNDS_ITSELF<Quotient<Target>> = true;

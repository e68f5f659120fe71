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

// The bits of the least scale that fits a magnitude, or 0 for 0. A block takes the maximum of its parts' needs.
template <class Target, class T> DEVICE u32 need_of(T largest) {
  if (largest == 0) return 0;
  return bit_cast<u32>(largest != largest ? not_a_number()
                                          : max_of<float>(largest / LARGEST_VALUE<Target>, 1.17549435e-38f));
}
DEVICE float scale_for(u32 need) { return need ? bit_cast<float>(need) : 1; }

// Divides by one scale, with the bits of an IEEE division.
struct alignas(8) Quantizer {
  float scale, reciprocal;

  // Outside this range, the remainder in `quick` could underflow, or a zero could lose its sign.
  static DEVICE Quantizer of(float scale) {
    return {scale, scale >= 0x1p-80f && scale <= 0x1p100f ? 1 / scale : not_a_number()};
  }
  // Whether `quick` serves magnitudes up to this one, which may be infinity or NaN.
  DEVICE bool is_quick(u32 largest) const { return bit_cast<float>(largest) * reciprocal < 0x1p120f; }
  // One correction by the exact remainder rounds correctly, since the reciprocal is itself correctly rounded.
  DEVICE float quick(float value) const {
    const float estimate = value * reciprocal;
    return fmaf(fmaf(estimate, scale, -value), -reciprocal, estimate);
  }
  // For any value and scale. A finite value stays finite, to saturate.
  template <class Target, class T> DEVICE Target careful(T value) const {
    const T quotient = value / scale;
    const bool overflows = fabs(value) <= MAX_FINITE<T> && fabs(quotient) > MAX_FINITE<T>;
    return convert<Target>(overflows ? copysign(MAX_FINITE<T>, quotient) : quotient);
  }
};

// Rounds two results of `quick`, and puts `low` in the lower byte.
template <class Target> DEVICE u16 round_pair(float low, float high) {
  if constexpr (IS_INTEGER<Target>) {
    // The last place of 1.5 * 2^23 is worth 1.
    auto rounded = [](float value) { return bit_cast<u32>(fminf(fmaxf(value, -128), 127) + 0x1.8p23f); };
    return ptx::low_bytes(rounded(low), rounded(high));
  } else if constexpr (ptx::WIDENS_FP8 && (SAME<Target, e4m3> || SAME<Target, e5m2>)) {
    return ptx::to_fp8_pair<SAME<Target, e4m3>>(low, high);
  } else {
    return Target::encode(low).bits | Target::encode(high).bits << 8;
  }
}

// Rounds `quotient(0)` to `quotient(N - 1)`, which are results of `quick`.
template <class Target, int N, class Quotient> DEVICE Bits<Vector<Target, N>> round_run(Quotient quotient) {
  auto pair = [&](int i) -> u32 { return round_pair<Target>(quotient(i), N > 1 ? quotient(i + 1) : 0); };
  if constexpr (N < 4) {
    return pair(0);
  } else {
    Vector<u32, N / 4> words;
#pragma unroll
    for (int i = 0; i < N; i += 4) words[i / 4] = pair(i) | pair(i + 2) << 16;
    return words;
  }
}

// Element types, and conversions that round exactly once. problem/rounding.py is the host's twin.

struct f16 {
  u16 bits;
};
struct bf16 {
  u16 bits;
};

// An 8-bit float. LARGEST is the code of its largest finite value. The "fnuz" formats have no
// negative zero: that code is their only NaN.
template <int MANTISSA, int BIAS, u32 LARGEST, bool HAS_INFINITY, bool FNUZ> struct Fp8 {
  u8 bits;

  static constexpr int SHIFT = 23 - MANTISSA;
  static constexpr u32 MIN_NORMAL = u32(128 - BIAS) << 23;  // As the bits of a float.

  DEVICE float decode() const {
    const u32 code = bits & 0x7f, sign = u32(bits & 0x80) << 24;
    // Placed in a float's fields, a code is its value times a power of two, subnormals included.
    const float value = bit_cast<float>(sign | code << SHIFT) * bit_cast<float>(u32(254 - BIAS) << 23);
    if (FNUZ ? bits != 0x80 : code <= LARGEST) return value;
    return bit_cast<float>(HAS_INFINITY && code == LARGEST + 1 ? sign | 0x7f800000 : 0x7fffffff);
  }

  // Finite overflow saturates. Infinity becomes NaN where the format has none.
  static DEVICE Fp8 encode(float value) {
    const u32 sign = bit_cast<u32>(value) >> 24 & 0x80, magnitude = bit_cast<u32>(value) & 0x7fffffff;
    const u32 clamped = min_of(magnitude, MIN_NORMAL + ((LARGEST - (1 << MANTISSA)) << SHIFT));
    // Adding a float whose last place is worth one step of this format rounds to nearest even.
    const u32 exponent = max_of(clamped & 0x7f800000, MIN_NORMAL), ruler = exponent + (SHIFT << 23);
    const u32 steps = bit_cast<u32>(bit_cast<float>(clamped) + bit_cast<float>(ruler)) - ruler;
    const u32 code = steps + ((exponent - MIN_NORMAL) >> SHIFT);
    if (HAS_INFINITY && magnitude == 0x7f800000) return {u8(sign | (LARGEST + 1))};
    if (magnitude >= 0x7f800000) return {u8(FNUZ ? 0x80 : 0x7f)};
    return {u8(FNUZ && code == 0 ? 0 : sign | code)};
  }
};
using e4m3 = Fp8<3, 7, 0x7e, false, false>;
using e5m2 = Fp8<2, 15, 0x7b, true, false>;
using e4m3fnuz = Fp8<3, 8, 0x7f, false, true>;
using e5m2fnuz = Fp8<2, 16, 0x7f, false, true>;

template <class T> constexpr bool IS_INTEGER = SAME<T, i8> || SAME<T, int> || SAME<T, i64>;
template <class T> constexpr bool IS_BUILT_IN = IS_INTEGER<T> || SAME<T, float> || SAME<T, double>;

DEVICE float not_a_number() { return bit_cast<float>(0x7fffffffu); }
// What marks a result as invalid: NaN, or the minimum of an integer type, which this rounds to.
template <class T> DEVICE float invalid() { return IS_INTEGER<T> ? bit_cast<float>(0xff800000u) : not_a_number(); }

// Rounds toward the odd neighbour, so that rounding again to a narrower type counts as one rounding.
DEVICE float round_to_odd(float value) { return value; }
DEVICE float round_to_odd(double value) {
  const float nearest = float(value);
  if (nearest == value || value != value) return nearest;
  return bit_cast<float>((bit_cast<u32>(nearest) - (fabs(double(nearest)) > fabs(value))) | 1);
}

// Rounds to the 10 mantissa bits that tensor cores read of a float. They would cut the rest off.
DEVICE float round_to_tf32(float value) {
  const u32 bits = bit_cast<u32>(value);
  return value != value ? not_a_number() : bit_cast<float>((bits + 0xfff + (bits >> 13 & 1)) & ~0x1fffu);
}

// Integers saturate, and take NaN as 0.
template <class To, class From> DEVICE To convert(From value) {
  if constexpr (SAME<To, From>) {
    return value;
  } else if constexpr (SAME<From, f16>) {
    return convert<To>(ptx::f16_to_float(value.bits));
  } else if constexpr (SAME<From, bf16>) {
    return convert<To>(bit_cast<float>(u32(value.bits) << 16));
  } else if constexpr (!IS_BUILT_IN<From>) {
    return convert<To>(value.decode());
  } else if constexpr (SAME<To, float> || SAME<To, double> ||
                       (IS_INTEGER<To> && IS_INTEGER<From> && sizeof(To) > sizeof(From))) {
    return To(value);
  } else if constexpr (SAME<From, i8>) {
    return convert<To>(float(value));
  } else if constexpr (IS_INTEGER<From>) {
    return convert<To>(double(value));
  } else if constexpr (IS_INTEGER<To>) {
    constexpr double LIMIT = SAME<To, i8> ? 127 : 2147483647;
    return value != value ? To(0) : To(rint(min_of(max_of(double(value), -LIMIT - 1), LIMIT)));
  } else if constexpr (SAME<To, f16>) {
    return {u16(ptx::to_f16_pair(round_to_odd(value), 0))};
  } else if constexpr (SAME<To, bf16>) {
    return {u16(ptx::to_bf16_pair(round_to_odd(value), 0))};
  } else {
    return To::encode(round_to_odd(value));
  }
}

// Whether a type has a `round_all` of its own.
template <class T> constexpr bool ROUNDS_ITSELF = false;

template <class To, class From, int N> DEVICE Vector<To, N> convert_all(const Vector<From, N>& values) {
  if constexpr (ROUNDS_ITSELF<To>) {
    return To::round_all(values);
  } else if constexpr (SAME<From, float> && sizeof(To) == 2 && N % 2 == 0) {
    Vector<u32, N / 2> pairs;
#pragma unroll
    for (int i = 0; i < N; i += 2)
      pairs[i / 2] =
          SAME<To, f16> ? ptx::to_f16_pair(values[i], values[i + 1]) : ptx::to_bf16_pair(values[i], values[i + 1]);
    return bit_cast<Vector<To, N>>(pairs);
  } else if constexpr (SAME<From, bf16> && SAME<To, float> && N % 2 == 0) {
    const auto pairs = bit_cast<Vector<u32, N / 2>>(values);
    Vector<float, N> converted;
#pragma unroll
    for (int i = 0; i < N; ++i) converted[i] = bit_cast<float>(i % 2 ? pairs[i / 2] & 0xffff0000 : pairs[i / 2] << 16);
    return converted;
  } else if constexpr (ptx::WIDENS_FP8 && (SAME<From, e4m3> || SAME<From, e5m2>) && sizeof(To) > 1 && N % 2 == 0) {
    const auto pairs = bit_cast<Vector<u16, N / 2>>(values);
    Vector<u32, N / 2> halves;
#pragma unroll
    for (int i = 0; i < N / 2; ++i) halves[i] = ptx::widen_fp8_pair<SAME<From, e4m3>>(pairs[i]);
    if constexpr (SAME<To, f16>) return bit_cast<Vector<f16, N>>(halves);
    else return convert_all<To>(convert_all<float>(bit_cast<Vector<f16, N>>(halves)));
  } else {
    Vector<To, N> converted;
#pragma unroll
    for (int i = 0; i < N; ++i) converted[i] = convert<To>(values[i]);
    return converted;
  }
}

DEVICE float multiply_add(float a, float b, float c) { return fmaf(a, b, c); }
DEVICE double multiply_add(double a, double b, double c) { return fma(a, b, c); }
DEVICE int multiply_add(int a, int b, int c) { return a * b + c; }

// exp and 1/x for activations: the hardware's short forms in f32, and the full ones in f64.
DEVICE float quick_exp2(float x) { return ptx::fast_exp2(x); }
DEVICE double quick_exp2(double x) { return exp2(x); }
DEVICE float quick_exp(float x) { return quick_exp2(x * 1.4426950408889634f); }
DEVICE double quick_exp(double x) { return exp(x); }
DEVICE float quick_reciprocal(float x) { return ptx::fast_reciprocal(x); }
DEVICE double quick_reciprocal(double x) { return 1 / x; }

// exp(x - reference), rounded to bf16. A reference of -infinity counts as finite, so that an x of -infinity gives 0.
DEVICE float exp_in_bf16(float x, float reference) {
  constexpr float LOG2_E = 1.4426950408889634f;
  return bit_cast<float>(ptx::to_bf16_pair(0, ptx::fast_exp2(fma(x, LOG2_E, fmax(reference, -1e38f) * -LOG2_E))));
}

// Among bf16 values that are never negative, the sign bit can tag one whose other bits are the first 15 of an f16.
// Rounding the result of `tagged` to bf16 gives such a value.
DEVICE float tagged(float x) { return bit_cast<float>(ptx::to_f16_pair(0, x) >> 1 | 1u << 31); }
DEVICE bool is_tagged(bf16 value) { return value.bits >> 15; }
DEVICE float untagged(bf16 value) { return ptx::f16_to_float(value.bits << 1); }

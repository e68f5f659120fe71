// Plain C++ that every kernel needs. Device code includes no toolkit or standard header.

#define INLINED __attribute__((always_inline))  // A long lambda would be called, which serialises its wgmma.
#define DEVICE inline INLINED

using i8 = signed char;
using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using i64 = long long;
using u64 = unsigned long long;

constexpr int WARP = 32;

template <class T> constexpr T min_of(T a, T b) { return b < a ? b : a; }
template <class T> constexpr T max_of(T a, T b) { return a < b ? b : a; }
constexpr u32 ceil_div(u32 a, u32 b) { return (a + b - 1) / b; }

template <class T, class U> constexpr bool SAME = false;
template <class T> constexpr bool SAME<T, T> = true;

// N adjacent values. Up to 16 bytes of them move with one instruction.
template <class T, int N> struct alignas(min_of<int>(16, sizeof(T) * (N & -N))) Vector {
  T at[N];
  DEVICE T& operator[](int i) { return at[i]; }
  DEVICE const T& operator[](int i) const { return at[i]; }
  DEVICE void operator+=(const Vector& other) {
#pragma unroll
    for (int i = 0; i < N; ++i) at[i] += other[i];
  }
};

template <class To, class From> DEVICE To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From), "bit_cast needs equal sizes");
  union {
    From from;
    To to;
  } both = {from};
  return both.to;
}

// A value's bits in whole registers. The compiler would keep each narrow element in one of its own.
template <int BYTES> struct Unsigned {
  using Type = Vector<u32, BYTES / 4>;
};
template <> struct Unsigned<2> {
  using Type = u16;
};
template <> struct Unsigned<1> {
  using Type = u8;
};
template <class T> using Bits = typename Unsigned<sizeof(T)>::Type;

// A loop whose index is a compile-time constant, `decltype(i)::VALUE`, so that it can pick a type.
template <int I> struct Index {
  static constexpr int VALUE = I;
};
template <int END, int I = 0, class Body> DEVICE void static_for(Body body) {
  if constexpr (I < END) {
    body(Index<I>{});
    static_for<END, I + 1>(body);
  }
}

// The driver's description of a tensor for TMA. Its contents are opaque.
struct alignas(64) TensorMap {
  u64 opaque[16];
};

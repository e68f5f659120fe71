// The functions of CUDA's math library that the host's lacks, for users' ops. The quick forms are exact here.

// Newer C libraries have some of them, so each name stands for a function of our own.
#define UNARY(name, body) \
  template <class T> T device_##name(T x) { return body; }

constexpr double DEVICE_PI = 3.14159265358979323846;

// Solves erfc(x) = y by bisection.
inline double solve_erfc(double y) {
  if (!(y > 0 && y < 2)) return y == 0 ? INFINITY : y == 2 ? -INFINITY : NAN;
  double low = -28, high = 28;
  for (int i = 0; i < 100; ++i) (erfc((low + high) / 2) > y ? low : high) = (low + high) / 2;
  return high;
}

UNARY(rsqrt, 1 / sqrt(x))
UNARY(rcbrt, 1 / cbrt(x))
UNARY(sinpi, sin(DEVICE_PI* remainder(x, T(2))))
UNARY(cospi, cos(DEVICE_PI* remainder(x, T(2))))
UNARY(normcdf, erfc(-x* sqrt(0.5)) / 2)
UNARY(normcdfinv, -sqrt(2.0) * solve_erfc(2.0 * x))
UNARY(erfcinv, solve_erfc(x))
UNARY(erfinv, fabs(x) < 1e-4 ? sqrt(DEVICE_PI) / 2 * x * (1 + DEVICE_PI / 12 * x * x) : solve_erfc(1.0 - x))
UNARY(erfcx, x < 25 ? exp(1.0 * x * x) * erfc(1.0 * x) : (1 - 0.5 / x / x + 0.75 / x / x / x / x) / x / sqrt(DEVICE_PI))
#undef UNARY

#define rsqrt(x) device_rsqrt(1.0f * (x))
#define rsqrtf(x) device_rsqrt(float(x))
#define rcbrt(x) device_rcbrt(1.0f * (x))
#define rcbrtf(x) device_rcbrt(float(x))
#define sinpi(x) device_sinpi(1.0f * (x))
#define sinpif(x) device_sinpi(float(x))
#define cospi(x) device_cospi(1.0f * (x))
#define cospif(x) device_cospi(float(x))
#define normcdf(x) device_normcdf(1.0f * (x))
#define normcdff(x) device_normcdf(float(x))
#define normcdfinv(x) device_normcdfinv(1.0f * (x))
#define normcdfinvf(x) device_normcdfinv(float(x))
#define erfcinv(x) device_erfcinv(1.0f * (x))
#define erfcinvf(x) device_erfcinv(float(x))
#define erfinv(x) device_erfinv(1.0f * (x))
#define erfinvf(x) device_erfinv(float(x))
#define erfcx(x) device_erfcx(1.0f * (x))
#define erfcxf(x) device_erfcx(float(x))

template <class T, class U> auto min(T x, U y) { return decltype(x + y)(fmin(x, y)); }
template <class T, class U> auto max(T x, U y) { return decltype(x + y)(fmax(x, y)); }

inline unsigned __dp4a(unsigned a, unsigned b, unsigned sum) {
  for (int shift = 0; shift < 32; shift += 8) sum += (a >> shift & 255) * (b >> shift & 255);
  return sum;
}

// The host's math.h declares several of these names without defining them, so they are macros.
#define __expf(x) expf(x)
#define __exp10f(x) powf(10, x)
#define __logf(x) logf(x)
#define __log2f(x) log2f(x)
#define __log10f(x) log10f(x)
#define __powf(x, y) powf(x, y)
#define __sinf(x) sinf(x)
#define __cosf(x) cosf(x)
#define __tanf(x) tanf(x)
#define __tanhf(x) tanhf(x)
#define __saturatef(x) fminf(fmaxf(x, 0), 1)
#define __fdividef(x, y) (float(x) / float(y))
#define fdividef(x, y) __fdividef(x, y)
#define __fdiv_rn(x, y) __fdividef(x, y)
#define __frcp_rn(x) (1 / float(x))
#define __fsqrt_rn(x) sqrtf(x)
#define __frsqrt_rn(x) (1 / sqrtf(x))
#define __fadd_rn(x, y) (float(x) + float(y))
#define __fsub_rn(x, y) (float(x) - float(y))
#define __fmul_rn(x, y) (float(x) * float(y))
#define __fmaf_rn(x, y, z) fmaf(x, y, z)
#define __float_as_int(x) bit_cast<int>(float(x))
#define __float_as_uint(x) bit_cast<unsigned>(float(x))
#define __int_as_float(x) bit_cast<float>(int(x))
#define __uint_as_float(x) bit_cast<float>(unsigned(x))

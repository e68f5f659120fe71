// Functions of complex values, for epilogues. Each part of a result is an op of its own, and the compiler shares their
// work. Branch cuts lie where NumPy's do.

template <class T> struct Complex {
  T real, imag;
};

template <class T> DEVICE Complex<T> complex_multiply(Complex<T> x, Complex<T> y) {
  return {x.real * y.real - x.imag * y.imag, x.real * y.imag + x.imag * y.real};
}

template <class T> DEVICE Complex<T> complex_gate(Complex<T> x, Complex<T> y) {
  return y.real == 0 && y.imag == 0 ? Complex<T>{0, 0} : complex_multiply(x, y);
}

// Smith's method, which squares nothing and so keeps the range.
template <class T> DEVICE Complex<T> complex_divide(Complex<T> x, Complex<T> y) {
  if (y.real == 0 && y.imag == 0) return {x.real / T(0), x.imag / T(0)};
  if (fabs(y.real) < fabs(y.imag)) x = {x.imag, -x.real}, y = {y.imag, -y.real};
  const T ratio = y.imag / y.real, divisor = y.real + y.imag * ratio;
  return {(x.real + x.imag * ratio) / divisor, (x.imag - x.real * ratio) / divisor};
}

template <class T> DEVICE Complex<T> complex_exp(Complex<T> x) {
  const T modulus = exp(x.real);
  return {modulus * cos(x.imag), x.imag == 0 ? x.imag : modulus * sin(x.imag)};
}

template <class T> DEVICE Complex<T> complex_log(Complex<T> x) {
  return {log(hypot(x.real, x.imag)), atan2(x.imag, x.real)};
}

template <class T> DEVICE Complex<T> complex_sqrt(Complex<T> x) {
  const T larger = sqrt(fabs(x.real) / 2 + hypot(x.real, x.imag) / 2);
  const T smaller = larger == 0 ? 0 : fabs(x.imag) / (2 * larger);
  return x.real < 0 ? Complex<T>{smaller, copysign(larger, x.imag)} : Complex<T>{larger, copysign(smaller, x.imag)};
}

template <class T> DEVICE Complex<T> complex_tanh(Complex<T> x) {
  const T along = tanh(x.real), across = tan(x.imag);
  return complex_divide<T>({along, across}, {1, along * across});
}

// Small whole powers are products, and so exact where they can be.
template <class T> DEVICE Complex<T> complex_power(Complex<T> x, Complex<T> y) {
  if (y.imag == 0 && fabs(y.real) < 100 && y.real == rint(y.real)) {
    Complex<T> power = {1, 0};
    for (int left = int(fabs(y.real)); left; left /= 2, x = complex_multiply(x, x))
      if (left % 2) power = complex_multiply(power, x);
    return y.real < 0 ? complex_divide<T>({1, 0}, power) : power;
  }
  if (x.real == 0 && x.imag == 0 && y.real > 0) return {0, 0};
  return complex_exp(complex_multiply(y, complex_log(x)));
}

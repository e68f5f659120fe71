// The simt mainloop's multiplication: an outer product in each thread's own registers.

DEVICE float multiply_add(float a, float b, float c) { return fmaf(a, b, c); }
DEVICE double multiply_add(double a, double b, double c) { return fma(a, b, c); }
DEVICE int multiply_add(int a, int b, int c) { return a * b + c; }

DEVICE void multiply(Vector<Accumulator, C::VALUES>& sums, const A::Fragment& a, const B::Fragment& b) {
#pragma unroll
  for (int r = 0; r < C::ROWS; ++r)
#pragma unroll
    for (int c = 0; c < C::COLUMNS; ++c) sums[C::value(r, c)] = multiply_add(a[r], b[c], sums[C::value(r, c)]);
}

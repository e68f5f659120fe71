// The packing kernel's writer for bf16x6.
//
// It writes a float as the sum of three bf16 pieces, in six planes that lie end to end along K.
// The hex digits of PIECES say which piece each holds. Infinity and NaN go only in the last plane, where they
// meet the other operand's leading piece, and never one that may be 0.

#include <Params>

DEVICE float piece_of(float value, int plane) {
  if (!(fabsf(value) <= 3.4028234e38f)) return plane == Writer::PLANES - 1 ? value : 0;
  // The leading piece is clamped to the largest bf16, or it could round up to infinity.
  float piece = convert<float>(convert<bf16>(min_of(max_of(value, -3.3895314e38f), 3.3895314e38f)));
  for (int i = 0; i < (Writer::PIECES >> 4 * plane & 15); ++i) piece = convert<float>(convert<bf16>(value -= piece));
  return piece;
}

template <class Run> DEVICE void write_run(const Params& params, u64 target, const Run& run) {
#pragma unroll
  for (int plane = 0; plane < Writer::PLANES; ++plane) {
    Vector<float, Writer::VECTOR> pieces;
#pragma unroll
    for (int e = 0; e < Writer::VECTOR; ++e) pieces[e] = piece_of(convert<float>(run[e]), plane);
    ptx::store_global(target + plane * params.plane_stride, convert_all<bf16>(pieces));
  }
}

// The epilogue of a product of residues, all in integers.

// From 0 to one below the modulus. `reciprocal` is 2^32 over that, rounded, so the quotient is off by one at most.
DEVICE int residue_of(int value, int modulus, int reciprocal) {
  u32 rest = u32(value) - u32(i64(value) * reciprocal >> 32) * modulus;
  rest = min_of<u32>(rest, rest + modulus);
  return min_of<u32>(rest, rest - modulus);
}

// The type of its output, which must not saturate.
struct LowByte {
  u8 bits;

  template <int N> static DEVICE Vector<LowByte, N> round_all(const Vector<int, N>& values) {
    if constexpr (N == 2) return bit_cast<Vector<LowByte, N>>(ptx::low_bytes(values[0], values[1]));
    Vector<LowByte, N> bytes;
#pragma unroll
    for (int i = 0; i < N; ++i) bytes[i] = {u8(values[i])};
    return bytes;
  }
};
template <> constexpr bool ROUNDS_ITSELF<LowByte> = true;

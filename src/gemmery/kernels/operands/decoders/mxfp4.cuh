// MXFP4: e2m1 × 2^(e - 127). One multiplication does, unless the scale is 2 or more, or too small for an f16.
// int4.cuh explains a Group.

#include "operands/decoders/e2m1.cuh"

struct Group {
  static constexpr float UNSCALE = 1;
  static constexpr int FIELD = IS_F16 ? 10 : 7, REBIAS = DEFICIT<Half> + (IS_F16 ? 15 : 127) - 127;
  u32 exponents, factors;

  Group() = default;
  template <class Address> DEVICE Group(Address record, u32 row)
      : exponents(ptx::spread_bytes(load<u16>(record + row))), factors((exponents + twice(REBIAS)) << FIELD) {}

  DEVICE bool is_plain() const {
    const u32 too_small = REBIAS > 0 ? 0 : ~(exponents + twice(127 + REBIAS));
    return !((exponents | too_small) & twice(128));
  }

  DEVICE u32 quick(u32 word, int p) const { return times(placed<Half>(word, p), ptx::both(factors, p % 2)); }
  DEVICE u32 careful(u32 word, int p) const {
    const u32 exponent = exponents >> p % 2 * 16 & 255;
    const float scale = exponent == 255 ? not_a_number() : bit_cast<float>(max_of(exponent << 23, 1u << 22));
    const Floats small = floats_of<bf16>(placed<bf16>(word, p));
    return scaled_pair({small[0] * 0x1p126f, small[1] * 0x1p126f}, scale);
  }
};

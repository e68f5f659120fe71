// int4: (code - zero point) × scale. The difference is exact, so a weight is rounded once.
//
// Each 4-bit format has a `Group`: what a thread needs of one record, for its two rows. `quick` and `careful` decode
// pair p of a word, and agree wherever the group `is_plain`. Their results, times UNSCALE, are the weights.

#include "operands/decoders/pairs.cuh"

struct Group {
  using Scale = Decoding::Scale;
  static constexpr float UNSCALE = 1;
  // Two bf16 values hold an f16 scale, and the smaller one's products are exact.
  static constexpr bool TWO_PARTS = SAME<Scale, f16> && !IS_F16;
  u32 minus_zeros = SIGNS | RULER | twice(Decoding::MIDDLE), high, low;
  Floats scales;

  Group() = default;
  template <class Address> DEVICE Group(Address record, u32 row) {
    const auto given = load<Vector<Scale, 2>>(record + row * u32(sizeof(Scale)));
    scales = convert_all<float>(given);
    if constexpr (SAME<Scale, Half>) high = bit_cast<u32>(given);
    else high = pair_of(scales);
    low = pair_of({scales[0] - floats_of(high)[0], scales[1] - floats_of(high)[1]});
    if constexpr (Decoding::ZEROS)
      minus_zeros =
          ptx::mask_or(load<u8>(record + 16 * u32(sizeof(Scale)) + row / 2) * 0x1001, twice(15), SIGNS | RULER);
  }

  DEVICE bool is_plain() const {
    if constexpr (SAME<Scale, Half>) return true;
    else if constexpr (TWO_PARTS) return fabsf(scales[0] + scales[1]) < 0x1p20f;
    else return floats_of(high)[0] == scales[0] && floats_of(high)[1] == scales[1];
  }

  DEVICE u32 steps(u32 word, int p) const {
    return plus(ptx::mask_or(word >> 4 * p, twice(15), RULER), ptx::both(minus_zeros, p % 2));
  }
  DEVICE u32 quick(u32 word, int p) const {
    const u32 count = steps(word, p);
    return multiply_add(count, ptx::both(high, p % 2), TWO_PARTS ? times(count, ptx::both(low, p % 2)) : SIGNS);
  }
  DEVICE u32 careful(u32 word, int p) const { return scaled_pair(floats_of(steps(word, p)), scales[p % 2]); }
};

// NVFP4: e2m1 × an e4m3 scale, which is exact. The scale makes up for as much of the codes' deficit as its type holds.
// int4.cuh explains a Group.

#include "operands/decoders/e2m1.cuh"

struct Group {
  static constexpr int LEFT = IS_F16 ? 7 : 8;
  static constexpr float UNSCALE = 1 << LEFT;
  u32 factors;

  Group() = default;
  template <class Address> DEVICE Group(Address record, u32 row)
      : factors(times(bit_cast<u32>(convert_all<Half>(load<Vector<e4m3, 2>>(record + row))),
                      power_of_two(DEFICIT<Half> - LEFT))) {}

  DEVICE bool is_plain() const { return true; }
  DEVICE u32 quick(u32 word, int p) const { return times(placed<Half>(word, p), ptx::both(factors, p % 2)); }
  DEVICE u32 careful(u32 word, int p) const { return quick(word, p); }
};

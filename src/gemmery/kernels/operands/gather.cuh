// The indices of a gathered operand that one thread of a Copier needs: COUNT of them, STEP apart from its `own` on.
//
// Along M or N they are read once. Along K, those of the next step are on their way while this one is copied.

#include "work.cuh"

template <class Operand, int COUNT, int STEP> struct Picks {
  using Index = typename Operand::Index;
  u64 address;
  i64 stride;
  int bound, end;
  Index ahead[COUNT];
  int picked[COUNT];  // Below 0 where there is nothing to read.

  Picks() = default;
  template <class Gather>
  DEVICE Picks(const Gather& gather, int own, int first, int end)
      : address(gather.address + own * gather.stride), stride(gather.stride), bound(gather.bound), end(end - own) {
    request(first);
    if constexpr (!Operand::GATHERS_K) check();
  }

  DEVICE void advance(int next) {
    if constexpr (Operand::GATHERS_K) check(), request(next);
  }

 private:
  DEVICE void request(int first) {
#pragma unroll
    for (int i = 0; i < COUNT; ++i) {
      const int at = first + i * STEP;
      ahead[i] = at < end ? ptx::load_global<Index>(address + at * stride) : -1;
    }
  }

  DEVICE void check() {
#pragma unroll
    for (int i = 0; i < COUNT; ++i) picked[i] = ahead[i] >= 0 && ahead[i] < bound ? int(ahead[i]) : -1;
  }
};

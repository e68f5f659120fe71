// The indices of a gathered operand that one thread of a Copier needs: COUNT of them, STEP apart from its `own` on.
//
// Along M or N they are read once. Along K, those of the next DEPTH steps are on their way while this one is copied.

#include "work.cuh"

template <class Operand, int COUNT, int STEP> struct Picks {
  using Index = typename Operand::Index;
  static constexpr int DEPTH = Operand::GATHERS_K && COUNT * sizeof(Index) <= 32 ? 2 : 1;
  static constexpr u32 NOTHING = ~0u;
  u64 address;
  i64 stride;
  u32 bound;
  int end;
  Index ahead[DEPTH][COUNT];
  u32 picked[COUNT];  // Those that are not below `bound` must not be read.

  Picks() = default;
  // `second` is where the second step of K starts.
  template <class Gather> DEVICE Picks(const Gather& gather, int own, int first, int second, int end)
      : address(gather.address + own * gather.stride),
        stride(Operand::INDEX_IS_PACKED ? sizeof(Index) : gather.stride),
        bound(gather.bound),
        end(end - own) {
#pragma unroll
    for (int step = 0; step < DEPTH; ++step) request(ahead[step], step ? second : first);
    if constexpr (!Operand::GATHERS_K) take();
  }

  DEVICE void advance(int next) {
    if constexpr (Operand::GATHERS_K) take(), request(ahead[DEPTH - 1], next + (DEPTH - 1) * Tile::K);
  }

 private:
  DEVICE void request(Index (&indices)[COUNT], int first) const {
    const u64 from = address + first * stride;
#pragma unroll
    for (int i = 0; i < COUNT; ++i)
      indices[i] = i * STEP < end - first ? ptx::load_global<Index>(from + i * STEP * stride) : -1;
  }

  DEVICE void take() {
#pragma unroll
    for (int i = 0; i < COUNT; ++i) {
      picked[i] = sizeof(Index) == 4 || u64(ahead[0][i]) < NOTHING ? u32(ahead[0][i]) : NOTHING;
      ahead[0][i] = ahead[DEPTH - 1][i];
    }
  }
};

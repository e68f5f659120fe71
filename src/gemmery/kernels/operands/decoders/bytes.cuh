// The decoder of int8 and fp8 weights, which lie in plain rows. Widening them is exact, and block scales apply to each
// step's sums, in f32. nibbles.cuh explains the parts.

#include <B>

#include "operands/copy.cuh"
#include "operands/decoders/pairs.cuh"
#include "operands/promote.cuh"

struct Decoder {
  static constexpr float UNSCALE = 1;

  // Rows 8 apart would share their banks.
  static DEVICE bool swaps_rows() { return lane() >= 16; }
  static DEVICE u32 row(u32 band, int which) { return 16 * band + lane() / 4 * 2 + (which ^ swaps_rows()); }

  template <class Element> static DEVICE u32 widened(u16 pair) {
    if constexpr (SAME<Element, i8>) {  // The top bit is worth -128.
      const u32 bytes = ptx::spread_bytes(pair);
      return plus(ptx::mask_or(bytes, twice(127), RULER), ptx::mask_or(bytes, twice(128), SIGNS | RULER));
    } else {
      return bit_cast<u32>(convert_all<Half>(bit_cast<Vector<Element, 2>>(pair)));
    }
  }

  DEVICE void decode(u32 stage, u32, u32 band, int k, Fragment (&fragments)[Decoding::FRAGMENTS]) const {
#pragma unroll
    for (int i = 0; i < 4 * Decoding::FRAGMENTS; ++i) {
      // A stage starts the swizzle anew, so a move along the line is one exclusive or.
      const u32 first = stage + B::OFFSET + tile_offset<B>(row(band, i % 2), lane() % 4 * 2), along = k + i / 4 * 16;
      const u32 address = (first ^ along % B::LINE) + tile_offset<B>(0, along / B::LINE * B::LINE + i / 2 % 2 * 8);
      fragments[i / 4][i % 4] = widened<B::Element>(load<u16>(address));
    }
  }

  static DEVICE Floats scales(u32 side, u32 band) {
    return {load<float>(side + 4 * row(band, 0)), load<float>(side + 4 * row(band, 1))};
  }
};

// A scale for each row.
struct Side {
  const Work& work;

  DEVICE Side(const Params&, const Work& work) : work(work) {}

  DEVICE void copy(u32 side, int k) const {
    if constexpr (B::SCALE_GRAIN > 0) {
#pragma unroll
      for (u32 first = 0; first < Operands::BS * Tile::N; first += Decoding::SIDE_COPIERS)
        if (const u32 row = first + ptx::thread() % Decoding::SIDE_COPIERS; row < Operands::BS * Tile::N)
          copy_scale<B::Scale>(side + 4 * row,
                               scale_address<B>(work, 1 + row / Tile::N, work.n + row % Tile::N, work.problem->n, k));
    }
  }

  DEVICE void prefetch(int, int) const {}
};

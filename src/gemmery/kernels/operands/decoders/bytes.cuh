// The decoder of int8 and fp8 weights, which lie in plain rows. Widening them is exact, and block scales apply to each
// step's sums, in f32. nibbles.cuh explains the parts.

#include <B>

#include "operands/copy.cuh"
#include "operands/decoders/pairs.cuh"
#include "operands/promote.cuh"

constexpr u32 ALL_ROWS = Operands::BS * Tile::N;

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

  struct Place {
    u32 rows[2], scales[2];

    DEVICE Place(u32 band, u32 slice) {
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        rows[i] = kept(B::OFFSET + tile_offset<B>(row(band, i), slice * Decoding::SLICE + lane() % 4 * 2));
        scales[i] = 4 * (ALL_ROWS * slice + row(band, i));
      }
    }
  };

  DEVICE void decode(u32 stage, u32, const Place& place, int band, int k,
                     Fragment (&fragments)[Decoding::FRAGMENTS]) const {
#pragma unroll
    for (int i = 0; i < 4 * Decoding::FRAGMENTS; ++i)
      fragments[i / 4][i % 4] =
          widened<B::Element>(load<u16>(moved<B>(stage + place.rows[i % 2], 16 * band, k + i / 2 * 8)));
  }

  static DEVICE Floats scales(u32 side, const Place& place, int band) {
    return {load<float>(side + place.scales[0] + 64 * band), load<float>(side + place.scales[1] + 64 * band)};
  }
};

// A scale for each row and slice. Slices past the end take the last one: their sums are zero.
struct Side {
  static constexpr u32 COUNT = ALL_ROWS * Tile::K / Decoding::SLICE;
  const Work& work;

  DEVICE Side(const Params&, const Work& work) : work(work) {}

  DEVICE void copy(u32 side, int k) const {
    if constexpr (B::SCALE_GRAIN > 0) {
#pragma unroll
      for (u32 first = 0; first < COUNT; first += Decoding::SIDE_COPIERS) {
        const u32 i = first + ptx::thread() % Decoding::SIDE_COPIERS, row = i % ALL_ROWS;
        const int column = min_of<int>(k + i / ALL_ROWS * Decoding::SLICE, work.k_end - 1);
        if (i < COUNT)
          copy_scale<B::Scale>(
              side + 4 * i, scale_address<B>(work, 1 + row / Tile::N, work.n + row % Tile::N, work.problem->n, column));
      }
    }
  }

  DEVICE void prefetch(int, int) const {}
};

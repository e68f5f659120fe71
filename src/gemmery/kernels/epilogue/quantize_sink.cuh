// Quantises outputs in blocks of 1 by 128, for the fragment store, and leaves the others to another sink. store.cuh
// explains the hooks. The output after a QUANTIZED one takes its scales.
//
// A block's results wait in the registers that its accumulators have freed. The four lanes of a row then share their
// maxima, and exchange their bytes, so that each stores 16 adjacent ones. No shared memory is needed.

#include <OtherSink>

#include "operands/quantizer.cuh"

constexpr int BLOCK_SHARE = QUANTIZED_BLOCK / 4;

// A thread's results of one block in its two rows, for the outputs from the Oth on.
template <int O = 0> struct HeldBlocks : HeldBlocks<O + 1> {
  float rows[2][Array<O>::QUANTIZED ? BLOCK_SHARE : 1];
};
template <> struct HeldBlocks<Epilogue::OUTPUTS> {};

struct Sink : OtherSink {
  const Work& tile;
  HeldBlocks<> held = {};

  DEVICE Sink(const Work& work) : OtherSink(work), tile(work) {}

  template <int O, class Piece> DEVICE void take_piece(Piece& piece) {
    if constexpr (Array<O>::QUANTIZED) {
#pragma unroll
      for (int i = 0; i < Piece::COLUMNS / 2; ++i)
        row<O>(i / 2 % 2)[piece.column % QUANTIZED_BLOCK / 4 + i / 4 * 2 + i % 2] = piece.pairs[i / 2][i % 2];
    } else if constexpr (!Array<O>::IS_SCALE) {
      OtherSink::take_piece<O>(piece);
    }
  }

  DEVICE void end_piece(const Window& window, int top, int end) {
    const int left = end - QUANTIZED_BLOCK;
    if (end % QUANTIZED_BLOCK) return;
    static_for<Epilogue::OUTPUTS>([&](auto o) {
      if constexpr (Array<decltype(o)::VALUE>::QUANTIZED)
        if (top < window.rows && left < window.columns)
          quantize<decltype(o)::VALUE>(window.from(top + lane() / 4, left));
    });
    held = {};  // A piece that lies outside is not offered, and old values in its place would keep their registers.
  }

 private:
  template <int O> DEVICE auto& row(int r) { return static_cast<HeldBlocks<O>&>(held).rows[r]; }

  // N is a multiple of 16, so the 8 columns of a quad's pairs are all inside or all outside.
  template <int O> DEVICE void quantize(const Window& own) {
    using Target = typename Array<O>::Target;
    if (own.columns < QUANTIZED_BLOCK) {
#pragma unroll
      for (int i = 0; i < 2 * BLOCK_SHARE; ++i)
        row<O>(i % 2)[i / 2] = i / 4 * 8 < own.columns ? row<O>(i % 2)[i / 2] : 0;
    }
    const Matrix &values = tile.problem->arrays[O], &scales = tile.problem->arrays[O + 1];
    u64 to_values = address_of(values, tile.batch, own.top, 0) + own.left + lane() % 4 * 16;
    u64 to_scales = address_of(scales, tile.batch, own.top, own.left / u32(QUANTIZED_BLOCK));
    ptx::pin(to_values), ptx::pin(to_scales);  // Otherwise they are computed again for every store.
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      Vector<u32, BLOCK_SHARE / 4> words;
      const float scale = round_row<Target>(row<O>(r), words);
      const bool inside = 8 * r < own.rows;
      if (inside && lane() % 4 == 0) ptx::store_global(to_scales + 8 * r * scales.row_stride, scale);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const auto run = adjacent({words[4 * half], words[4 * half + 1], words[4 * half + 2], words[4 * half + 3]});
        if (inside && int(64 * half + lane() % 4 * 16) < own.columns)
          ptx::store_global(to_values + 8 * r * values.row_stride + 64 * half, run);
      }
    }
  }

  // Gives the scale.
  template <class Target>
  static DEVICE float round_row(const float (&values)[BLOCK_SHARE], Vector<u32, BLOCK_SHARE / 4>& words) {
    float chains[4] = {};
#pragma unroll
    for (int i = 0; i < BLOCK_SHARE; ++i) chains[i % 4] = ptx::max_or_nan(chains[i % 4], fabsf(values[i]));
    const u32 own =
        bit_cast<u32>(ptx::max_or_nan(ptx::max_or_nan(chains[0], chains[1]), ptx::max_or_nan(chains[2], chains[3])));
    u32 largest = own;
    if (own >= INFINITY_BITS) {
      largest = 0;
#pragma unroll
      for (float value : values) largest = max_of(largest, bit_cast<u32>(counted<Target>(value)));
    }
#pragma unroll
    for (u32 distance = 1; distance < 4; distance *= 2)
      largest = max_of(largest, ptx::shuffle(largest, lane() ^ distance));
    const auto quantizer = Quantizer::of(scale_for(need_of<Target>(bit_cast<float>(largest))));
    if (quantizer.is_quick(own))
      words = round_run<Target, BLOCK_SHARE>([&](int i) { return quantizer.quick(values[i]); });
    else words = round_run<Target, BLOCK_SHARE, true>([&](int i) { return any_quotient(values[i], quantizer.scale); });
    return quantizer.scale;
  }

  // Word i of each of a row's lanes has two of its pairs among the same 16 columns. Lane i gets those columns, in
  // order.
  static DEVICE Vector<u32, 4> adjacent(Vector<u32, 4> words) {
#pragma unroll
    for (u32 distance = 1; distance < 4; distance *= 2) {
      const bool upper = lane() & distance;
#pragma unroll
      for (u32 i = 0; i < 4; ++i) {
        if (i & distance) continue;
        const u32 taken = ptx::shuffle(upper ? words[i] : words[i + distance], lane() ^ distance);
        words[i] = upper ? taken : words[i];
        words[i + distance] = upper ? words[i + distance] : taken;
      }
    }
    auto halves = [&](int first, int half) { return ptx::pick_halves(words[first], words[first + 1], half); };
    return {halves(0, 0), halves(2, 0), halves(0, 1), halves(2, 1)};
  }
};

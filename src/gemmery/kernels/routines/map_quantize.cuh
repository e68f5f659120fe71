// Runs an element-wise program on tiles of 128 by 128, rounds its results to bf16, and quantises those in blocks of
// 128: along the rows, along the columns, or both. Each source is read once.
//
// A thread holds a run of 16, and 8 lanes hold a block. A result that is wanted along the columns waits in shared
// memory, from which the same threads then read runs of the columns.

#include <Block>
#include <Mapping>
#include <Params>

#include "operands/quantizer.cuh"

constexpr int SIDE = QUANTIZED_BLOCK, RUN = 16, RUNS = SIDE / RUN, ROWS_AT_ONCE = Block::THREADS / RUNS;
using Run = Vector<float, RUN>;

// A run of each source from the Ith on, as it was loaded.
template <int I = 0> struct Loaded {
  using Own = Input<I>;
  using Piece = Vector<typename Own::Element, Own::VECTOR>;
  Bits<Piece> pieces[RUN / Own::VECTOR] = {};
  typename Own::Factor factor = {};
  Loaded<I + 1> others;

  DEVICE void load(const Params& params, i64 row, int column) {
    const Strided &values = params.values[I], &factors = params.factors[I];
    if constexpr (Own::HAS_VALUES) {
#pragma unroll
      for (int i = 0; i < RUN; i += Own::VECTOR)
        if (column + i < params.width)
          pieces[i / Own::VECTOR] =
              ptx::load_global<Bits<Piece>>(values.address + row * values.down + (column + i) * values.across);
    }
    if constexpr (Own::HAS_FACTOR)
      factor = ptx::load_global<typename Own::Factor>(factors.address + row * factors.down +
                                                      u32(column) / SIDE * factors.across);
    others.load(params, row, column);
  }

  DEVICE void widen(Run* runs) const {
    const float scale = Own::HAS_FACTOR ? convert<float>(factor) : 1;
#pragma unroll
    for (int i = 0; i < RUN; i += Own::VECTOR) {
      const auto values = convert_all<float>(bit_cast<Piece>(pieces[i / Own::VECTOR]));
#pragma unroll
      for (int j = 0; j < Own::VECTOR; ++j) runs[I][i + j] = Own::HAS_VALUES ? values[j] * scale : scale;
    }
    others.widen(runs);
  }
};
template <> struct Loaded<Mapping::INPUTS> {
  DEVICE void load(const Params&, i64, int) {}
  DEVICE void widen(Run*) const {}
};

template <class Combine> DEVICE float across_block(float value, Combine combine) {
#pragma unroll
  for (u32 distance = 1; distance < RUNS; distance *= 2)
    value = combine(value, bit_cast<float>(ptx::shuffle(bit_cast<u32>(value), ptx::thread() % WARP ^ distance)));
  return value;
}

// A whole warp calls it. `line` is a row of the target's values, and `block` counts along that row.
DEVICE void quantize_run(Run run, const Strided& values, const Strided& scales, i64 line, i64 block, bool stores) {
  float largest = 0;
#pragma unroll
  for (float value : run.at) largest = fmaxf(largest, fabsf(value));
  if (largest > MAX_FINITE<float>) {
    largest = 0;
#pragma unroll
    for (float value : run.at) largest = fmaxf(largest, counted<e4m3>(value));
  }
  const float scale = scale_for(need_of<e4m3>(across_block(largest, [](float a, float b) { return fmaxf(a, b); })));
  // A power of two brings any scale into the range of `quick`, which turns infinity into NaN, as e4m3 must.
  const float shift = scale < 0x1p-64f ? 0x1p64f : scale > 0x1p64f ? 0x1p-64f : 1;
  const Quantizer quantizer = Quantizer::of(scale * shift);
  if (ptx::ballot(shift != 1)) {
#pragma unroll
    for (float& value : run.at) value *= shift;
  }
  const auto codes = round_run<e4m3, RUN>([&](int i) { return quantizer.quick(run[i]); });
  if (!stores) return;
  ptx::store_global(values.address + line * values.down + block * SIDE + ptx::thread() % RUNS * RUN, codes);
  if (ptx::thread() % RUNS == 0) ptx::store_global(scales.address + block * scales.down + line * 4, scale);
}

// Where shared memory has 8 columns of a row. Neither a row's 8 runs nor a column's meet in a bank.
DEVICE u32 staged_at(int slot, int row, int eighth) {
  return ptx::shared_base() + (slot * SIDE + row) * SIDE * 2 + eighth % 2 * SIDE + (eighth / 2 ^ row / RUN) * 16;
}

KERNEL(Params) {
  const u32 tile = ptx::block() / params.across, across = ptx::block() % params.across;
  const int column = across * SIDE + ptx::thread() % RUNS * RUN;
  ptx::await_previous_kernel();
  Vector<int, 4> span = {int(tile * SIDE)};
  span[1] = span[2] = min_of(SIDE, params.rows - span[0]);
  if (params.spans) span = ptx::load_global<Vector<int, 4>>(params.spans + sizeof(span) * u64(tile));
  const int first = span[0], rows = span[1], live_rows = span[2];
  if (rows == 0) return;

#pragma unroll 1
  for (int top = ptx::thread() / RUNS; top < SIDE; top += Mapping::IN_FLIGHT * ROWS_AT_ONCE) {
    int picked[Mapping::IN_FLIGHT];
    Loaded<> loaded[Mapping::IN_FLIGHT];
#pragma unroll
    for (int r = 0; r < Mapping::IN_FLIGHT; ++r) {
      picked[r] = first + top + r * ROWS_AT_ONCE;
      if (params.index && top + r * ROWS_AT_ONCE < live_rows)
        picked[r] = ptx::load_global<int>(params.index + 4 * u64(picked[r]));
    }
#pragma unroll
    for (int r = 0; r < Mapping::IN_FLIGHT; ++r)
      if (top + r * ROWS_AT_ONCE < live_rows) loaded[r].load(params, picked[r], column);

#pragma unroll
    for (int r = 0; r < Mapping::IN_FLIGHT; ++r) {
      const int row = top + r * ROWS_AT_ONCE;
      Run inputs[Mapping::INPUTS], results[Mapping::RESULTS];
      loaded[r].widen(inputs);
#pragma unroll
      for (int i = 0; i < RUN; ++i) {
        const bool is_inside = row < live_rows && column + i / Mapping::VECTOR * Mapping::VECTOR < params.width;
        const auto found = program(params, [&](int input) { return inputs[input][i]; });
#pragma unroll
        for (int j = 0; j < Mapping::RESULTS; ++j) results[j][i] = is_inside ? found[j] : 0;
      }
      static_for<Mapping::OUTPUTS>([&](auto index) {
        constexpr int O = decltype(index)::VALUE;
        using Own = Output<O>;
        const Strided &values = params.codes[O], &scales = params.scales[O];
        const auto rounded = convert_all<bf16>(results[Own::RESULT]);
        if constexpr (Own::BY_ROWS) {
          quantize_run(convert_all<float>(rounded), values, scales, first + row, across, row < rows);
        } else if constexpr (Own::BY_COLUMNS) {
          const auto halves = bit_cast<Vector<Vector<u32, 4>, 2>>(rounded);
#pragma unroll
          for (int half = 0; half < 2; ++half)
            ptx::store_shared(staged_at(Own::SLOT, row, ptx::thread() % RUNS * 2 + half), halves[half]);
        } else {
          float sum = 0;
#pragma unroll
          for (float value : results[Own::RESULT].at) sum += value;
          sum = across_block(sum, [](float a, float b) { return a + b; });
          if (row < rows && ptx::thread() % RUNS == 0)
            ptx::store_global(scales.address + across * scales.down + 4 * u64(first + row), sum);
        }
      });
    }
  }

  if constexpr (Mapping::SLOTS > 0) ptx::sync_block();
  static_for<Mapping::OUTPUTS>([&](auto index) {
    constexpr int O = decltype(index)::VALUE;
    if constexpr (Output<O>::BY_COLUMNS) {
#pragma unroll 1
      for (int pair = ptx::thread() / RUNS; pair < SIDE / 2; pair += ROWS_AT_ONCE) {
        const u32 start = staged_at(Output<O>::SLOT, ptx::thread() % RUNS * RUN, pair / 4) + pair % 4 * 4;
        Run runs[2];
#pragma unroll
        for (int i = 0; i < RUN; ++i) {
          const auto both = convert_all<float>(ptx::load_shared<Vector<bf16, 2>>(start + i * SIDE * 2));
          runs[0][i] = both[0], runs[1][i] = both[1];
        }
#pragma unroll
        for (int i = 0; i < 2; ++i)
          quantize_run(runs[i], params.codes[O], params.scales[O], across * SIDE + 2 * pair + i, tile, true);
      }
    }
  });
}

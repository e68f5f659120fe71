// Turns each row of exponentials into the gradient of its loss, up to a factor. A block takes one row.
// softmax_gradient.py describes the arrays.
//
// Most rows need only their target's element changed. One whose sum reaches the limit may hold tagged logits in place
// of some exponentials, and is first rewritten relative to the largest of those.

#include <Block>
#include <Params>
#include <Softmax>

constexpr u32 WARPS = Block::THREADS / WARP;

// Merges the values of the whole block in a fixed order, and gives every thread the result.
template <class Merge> DEVICE float across_block(float value, Merge merge) {
#pragma unroll
  for (u32 distance = 1; distance < WARP; distance *= 2)
    value = merge(value, bit_cast<float>(ptx::shuffle(bit_cast<u32>(value), ptx::thread() % WARP ^ distance)));
  if (ptx::thread() % WARP == 0) ptx::store_shared(ptx::shared_base() + ptx::thread() / WARP * 4, value);
  ptx::sync_block();
  value = ptx::load_shared<float>(ptx::shared_base());
#pragma unroll
  for (u32 warp = 1; warp < WARPS; ++warp) value = merge(value, ptx::load_shared<float>(ptx::shared_base() + 4 * warp));
  ptx::sync_block();
  return value;
}

// Shows `visit` each of this thread's elements of a row. With WRITES, it may change them.
template <bool WRITES, class Visit> DEVICE void each_element(u64 row, u32 classes, Visit visit) {
  using Run = Vector<bf16, 8>;
  constexpr u32 IN_FLIGHT = 4;
  const u32 runs = classes / 8;
#pragma unroll 1
  for (u32 first = ptx::thread(); first < runs; first += IN_FLIGHT * Block::THREADS) {
    auto at = [&](u32 i) { return row + u64(first + i * Block::THREADS) * sizeof(Run); };
    Bits<Run> loaded[IN_FLIGHT] = {};
#pragma unroll
    for (u32 i = 0; i < IN_FLIGHT; ++i)
      if (first + i * Block::THREADS < runs) loaded[i] = ptx::load_global<Bits<Run>>(at(i));
#pragma unroll
    for (u32 i = 0; i < IN_FLIGHT; ++i) {
      if (first + i * Block::THREADS >= runs) break;
      Run run = bit_cast<Run>(loaded[i]);
#pragma unroll
      for (bf16& stored : run.at) visit(stored);
      if constexpr (WRITES) ptx::store_global(at(i), run);
    }
  }
  if (const u32 column = 8 * runs + ptx::thread(); column < classes) {
    bf16 stored = ptx::load_global<bf16>(row + 2 * u64(column));
    visit(stored);
    if constexpr (WRITES) ptx::store_global(row + 2 * u64(column), stored);
  }
}

// Leaves only exponentials in the row, and gives their sum and how far their reference has risen.
DEVICE Vector<float, 2> rebase(u64 row, u32 classes, float reference) {
  float top = reference, sum = 0;
  each_element<false>(row, classes, [&](bf16 stored) { top = is_tagged(stored) ? fmax(top, untagged(stored)) : top; });
  top = across_block(top, [](float x, float y) { return fmax(x, y); });
  const float shrink = quick_exp(reference - top);
  each_element<true>(row, classes, [&](bf16& stored) {
    stored = convert<bf16>(is_tagged(stored) ? quick_exp(untagged(stored) - top) : convert<float>(stored) * shrink);
    sum += convert<float>(stored);
  });
  return {across_block(sum, [](float x, float y) { return x + y; }), top - reference};
}

DEVICE void scale_x(const Params& params, u32 token, float factor) {
  using Run = Vector<bf16, Softmax::VECTOR>;
  for (u32 column = ptx::thread() * Softmax::VECTOR; column < params.width;
       column += Block::THREADS * Softmax::VECTOR) {
    auto at = [&](const Strided& matrix) { return matrix.address + token * matrix.down + column * matrix.across; };
    auto values = convert_all<float>(ptx::load_global<Run>(at(params.x)));
#pragma unroll
    for (float& value : values.at) value = factor == 0 ? 0 : value * factor;
    ptx::store_global(at(params.scaled), convert_all<bf16>(values));
  }
}

KERNEL(Params) {
  const u32 token = ptx::block();
  const u64 row = params.exponentials.address + token * params.exponentials.down;
  auto own = [&](u64 vector) { return vector + 4 * u64(token); };
  ptx::await_previous_kernel();
  const i64 label = ptx::load_global<i64>(params.labels + 8 * u64(token));
  float sum = ptx::load_global<float>(own(params.sums)), factor = ptx::load_global<float>(own(params.weights)),
        loss = 0;
  const bool ordinary = sum < float(u64(1) << Softmax::LIMIT_BITS);

  if (label >= 0) {
    if (!ordinary) {
      const auto rebased = rebase(row, params.classes, ptx::load_global<float>(own(params.references)));
      sum = rebased[0];
      loss = log(sum) + rebased[1];
    }
    const float of_target = convert<float>(ptx::load_global<bf16>(row + 2 * label)), others = sum - of_target;
    if (ordinary) loss = log1p(others / of_target);
    // The target's element is the largest, so the factor makes up for its rounding.
    const bf16 rounded = convert<bf16>(-others);
    factor *= (others > 0 ? -others / convert<float>(rounded) : 1) / sum;
    ptx::sync_block();
    if (ptx::thread() == 0) ptx::store_global(row + 2 * label, rounded);
  } else if (!ordinary) {
    each_element<true>(row, params.classes, [](bf16& stored) { stored = {}; });
  }
  if (ptx::thread() == 0) ptx::store_global(own(params.losses), loss), ptx::store_global(own(params.factors), factor);
  scale_x(params, token, factor);
}

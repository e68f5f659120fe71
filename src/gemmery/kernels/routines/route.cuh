// Sorts the (token, choice) pairs by expert, and keeps their order within each: a counting sort in one launch.
//
// Block e places the pairs of expert e, and the last block those whose id is out of range. Each reads all ids twice, so
// that no block waits for another. A warp takes one run of the pairs.

#include <Block>
#include <Params>
#include <Routing>

constexpr u32 IN_FLIGHT = 8;

// Calls `visit` with each of a lane's pairs and its key, the whole warp together.
template <class Visit> DEVICE void each_pair(const Params& params, Visit visit) {
  const u32 begin = ptx::thread() / WARP * params.run, end = min_of(begin + params.run, params.pairs);
#pragma unroll 1
  for (u32 first = begin; first < end; first += IN_FLIGHT * WARP) {
    i64 ids[IN_FLIGHT] = {};
    auto pair = [&](u32 i) { return first + i * WARP + ptx::thread() % WARP; };
#pragma unroll
    for (u32 i = 0; i < IN_FLIGHT; ++i)
      if (pair(i) < end) ids[i] = ptx::load_global<Routing::Id>(params.ids + u64(pair(i)) * sizeof(Routing::Id));
#pragma unroll
    for (u32 i = 0; i < IN_FLIGHT; ++i)
      if (first + i * WARP < end) visit(pair(i), pair(i) < end ? u32(min_of<u64>(ids[i], params.experts)) : ~0u);
  }
}

KERNEL(Params) {
  using Counts = Vector<u32, 2>;  // Of lower experts, and of this one.
  const u32 expert = ptx::block(), warp = ptx::thread() / WARP, lane = ptx::thread() % WARP;
  ptx::await_previous_kernel();
  Counts own = {};
  each_pair(params, [&](u32, u32 key) {
    own += {u32(ptx::count_bits(ptx::ballot(key < expert))), u32(ptx::count_bits(ptx::ballot(key == expert)))};
  });
  if (lane == 0) ptx::store_shared(ptx::shared_base() + warp * sizeof(Counts), own);
  ptx::sync_block();

  u32 next = 0, end = 0;
  for (u32 other = 0; other < params.warps; ++other) {
    const Counts counts = ptx::load_shared<Counts>(ptx::shared_base() + other * sizeof(Counts));
    next += counts[0] + (other < warp ? counts[1] : 0);
    end += counts[0] + counts[1];
  }
  if (ptx::thread() == 0 && expert < params.experts) ptx::store_global(params.ends + 4 * u64(expert), end);
  if (own[1] == 0) return;
  each_pair(params, [&](u32 pair, u32 key) {
    using Share = Routing::Share;
    const u32 takers = ptx::ballot(key == expert), place = next + ptx::count_bits(takers & (1u << lane) - 1);
    next += ptx::count_bits(takers);
    if (key != expert) return;
    ptx::store_global(params.places + 4 * u64(pair), place);
    ptx::store_global(params.tokens + 4 * u64(place), pair / params.choices);
    ptx::store_global(params.shares + u64(place) * sizeof(Share),
                      ptx::load_global<Share>(params.weights + u64(pair) * sizeof(Share)));
  });
}

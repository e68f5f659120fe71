// Folds each row of a matrix, of values or of states, in a fixed order: the last step of a reduction.
//
// The source is `problem.a`, of m by k. A team of threads shares each run of rows. A long row is cut in chunks, each
// with a column of the target, `problem.b[0]`, and a second launch folds those.
//
// With ends, the batch counts groups, and each folds its own range of k: `band` rows of the group for each entry.

#include <Block>
#include <Finishing>

#include "epilogue/fold.cuh"
#include "schedulers/ends.cuh"
#include "schedulers/order.cuh"

using F = Fold<Kind(Finishing::KIND), Finishing::Value>;
constexpr int VECTOR = Finishing::VECTOR, IN_FLIGHT = 8;
using Folded = Vector<F::State, VECTOR>;

template <class Source> DEVICE Folded fold_entries(u64 address, i64 stride, int first, int end, int step) {
  Folded states;
#pragma unroll
  for (F::State& state : states.at) state = F::empty();
#pragma unroll 1
  for (; first < end; first += IN_FLIGHT * step) {
    Vector<Source, VECTOR> loaded[IN_FLIGHT] = {};
#pragma unroll
    for (int i = 0; i < IN_FLIGHT; ++i)
      if (first + i * step < end)
        loaded[i] = ptx::load_global<Vector<Source, VECTOR>>(address + (first + i * step) * stride);
#pragma unroll
    for (int i = 0; i < IN_FLIGHT * VECTOR; ++i) {
      const int entry = first + i / VECTOR * step;
      const Source& source = loaded[i / VECTOR][i % VECTOR];
      F::State& state = states[i % VECTOR];
      if (entry >= end) break;
      if constexpr (Finishing::READS_STATES) state = F::merge(state, source);
      else F::take(state, Vector<Finishing::Value, 1>{convert<Finishing::Value>(source)}, [&](int) { return entry; });
    }
  }
  return states;
}

template <class Target> DEVICE void store_result(u64 address, const F::State& state, int origin, bool any, bool valid) {
  if constexpr (Finishing::WRITES_STATES) ptx::store_global(address, Target(state));
  else if (valid) ptx::store_global(address, F::result<Target>(state, origin, any));
  else ptx::store_global(address, F::INDEXED ? convert<Target>(-1) : convert<Target>(invalid<Target>()));
}

KERNEL(Params) {
  const Problem& problem = params.problem;
  const Work work = batched_tile(&problem, params.grid, ptx::block());
  const u32 member = params.team_first ? ptx::thread() % params.team : ptx::thread() / params.across;
  const u32 run = params.team_first ? ptx::thread() / params.team : ptx::thread() % params.across;
  const int row = (work.m * params.across + run) * VECTOR;
  int begin = work.n * params.chunk, end = min_of(begin + params.chunk, problem.k), origin = 0;
  ptx::await_previous_kernel();

  const bool valid = !params.ends.address || in_order(params.ends, params.length);
  if (params.ends.address) {
    origin = valid ? end_of(params.ends, work.batch[0] - 1) : 0;
    begin = origin / params.band + params.spare * work.batch[0];
    end = begin + (valid ? ceil_div(end_of(params.ends, work.batch[0]) - origin, params.band) : 0);
  }
  Folded states = fold_entries<Finishing::Source>(address_of(problem.a, work.batch, row, 0), problem.a.column_stride,
                                                  begin + member, row < problem.m ? end : 0, params.team);
  auto slot = [&](u32 of) { return ptx::shared_base() + (of * params.across + run) * u32(sizeof(Folded)); };
  for (u32 half = params.team / 2; half > 0; half /= 2) {
    if (member >= half && member < 2 * half) ptx::store_shared(slot(member), states);
    ptx::sync_block();
    if (member >= half) continue;
    const Folded others = ptx::load_shared<Folded>(slot(member + half));
#pragma unroll
    for (int i = 0; i < VECTOR; ++i) states[i] = F::merge(states[i], others[i]);
  }
#pragma unroll
  for (int i = 0; i < VECTOR; ++i)
    if (member == 0 && row < problem.m)
      store_result<Finishing::Target>(address_of(problem.b[0], work.batch, row + i, work.n), states[i], origin,
                                      begin < end, valid);
}

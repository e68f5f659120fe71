// Scales and rounds a matrix, in regions of rows by columns that each get one scale.
//
// A team of TEAM threads, a warp or a block, takes a region. It finds the region's largest finite
// magnitude and then reads the region again, from cache, to write it. One scale for a whole matrix
// takes two launches instead: one leaves the maxima of its regions, and the next combines each `span`.
//
// `problem.a` is the source, `problem.b[0]` the target, `problem.arrays[0]` takes new scales, and
// `problem.arrays[1]` has any GIVEN ones.

#include <Block>
#include <Quantizing>

#include "schedulers/order.cuh"

using Source = Quantizing::Source;
using Target = Quantizing::Target;
using Given = Quantizing::Given;
using Compute = Quantizing::Compute;

constexpr float MIN_NORMAL = 1.17549435e-38f;
constexpr Compute MAX_FINITE = sizeof(Compute) == 4 ? 3.4028234663852886e38 : 1.7976931348623157e308;

// int8 cannot hold NaN or infinity, so they spoil the region's scale. Under a given scale, infinity saturates.
DEVICE bool spoils(Compute value) {
  return IS_INTEGER<Target> && (Quantizing::GIVEN ? value != value : !(fabs(value) <= MAX_FINITE));
}

// Scales are never negative, so their bits are in their order, and NaN is above all.
DEVICE u32 team_maximum(u32 value) {
#pragma unroll
  for (u32 distance = 1; distance < WARP; distance *= 2) value = max_of(value, ptx::shuffle(value, lane() ^ distance));
  if constexpr (Quantizing::TEAM > WARP) {
    if (lane() == 0) ptx::store_shared(ptx::shared_base() + ptx::thread() / WARP * 4, value);
    ptx::sync_block();
#pragma unroll
    for (int i = 0; i < Quantizing::TEAM / WARP; ++i)
      value = max_of(value, ptx::load_shared<u32>(ptx::shared_base() + i * 4));
  }
  return value;
}

KERNEL(Params) {
  const Problem& problem = params.problem;
  const u32 region = ptx::block() * (Block::THREADS / Quantizing::TEAM) + ptx::thread() / Quantizing::TEAM,
            member = ptx::thread() % Quantizing::TEAM;
  if (region >= params.grid.tiles) return;
  const Work work = batched_tile(&problem, params.grid, region);  // Tiles of 1 by 1: it counts regions.
  const int top = work.m * params.rows, left = work.n * params.columns;
  const u32 rows = min_of(params.rows, problem.m - top),
            runs = min_of(params.columns, problem.n - left) / Quantizing::VECTOR;
  const u32 across = params.lanes_across, down = Quantizing::TEAM / across;
  auto each_run = [&](auto visit) {
#pragma unroll 2
    for (u32 row = member / across; row < rows; row += down)
#pragma unroll 2
      for (u32 run = member % across; run < runs; run += across) {
        const u64 source = address_of(problem.a, work.batch, top + row, left + run * Quantizing::VECTOR);
        visit(convert_all<Compute>(ptx::load_global<Vector<Source, Quantizing::VECTOR>>(source)), top + row,
              left + run * Quantizing::VECTOR);
      }
  };
  ptx::await_previous_kernel();

  float scale = params.numbers[0];
  if (Quantizing::GIVEN && problem.arrays[1].address)
    scale = convert<float>(ptx::load_global<Given>(address_of(problem.arrays[1], work.batch, work.m, work.n)));
  if constexpr (!Quantizing::ONLY_ROUNDS) {
    u32 bits = 0;
    if constexpr (Quantizing::COMBINES) {
      const u64 maxima = params.maxima + 4 * u64(region - region % params.span);
      for (int i = member; i < params.span; i += Quantizing::TEAM)
        bits = max_of(bits, ptx::load_global<u32>(maxima + 4 * u64(i)));
    } else {
      Compute largest = 0;
      bool spoiled = false;
      each_run([&](const Vector<Compute, Quantizing::VECTOR>& values, int, int) {
#pragma unroll
        for (Compute value : values.at) {
          largest = fabs(value) <= MAX_FINITE ? max_of<Compute>(largest, fabs(value)) : largest;
          spoiled |= spoils(value);
        }
      });
      bits = bit_cast<u32>(spoiled        ? not_a_number()
                           : largest == 0 ? 0
                                          : max_of<float>(largest / Quantizing::LARGEST, MIN_NORMAL));
    }
    const float found = bit_cast<float>(bits = team_maximum(bits));
    if constexpr (Quantizing::MEASURES) {
      if (member == 0) ptx::store_global(params.maxima + 4 * u64(region), bits);
      return;
    }
    scale = Quantizing::GIVEN && found == found ? scale : bits == 0 ? 1 : found;
    if (member == 0 && (!Quantizing::COMBINES || region % params.span == 0))
      ptx::store_global(address_of(problem.arrays[0], work.batch, work.m, work.n), scale);
  }
  each_run([&](Vector<Compute, Quantizing::VECTOR> values, int row, int column) {
#pragma unroll
    for (Compute& value : values.at) {
      // A finite value must stay finite, to saturate. A scale that was found here cannot make it overflow.
      const Compute quotient = value / scale;
      value = Quantizing::GIVEN && fabs(value) <= MAX_FINITE && fabs(quotient) > MAX_FINITE
                  ? copysign(MAX_FINITE, quotient)
                  : quotient;
    }
    ptx::store_global(address_of(problem.b[0], work.batch, row, column), convert_all<Target>(values));
  });
}

// Scales and rounds a matrix, in regions of rows by columns that each get one scale.
//
// A team of TEAM threads, a warp or a block, takes a region. It finds the region's largest finite
// magnitude and then reads the region again, from cache, to write it. One scale for a whole matrix
// takes two launches instead: one leaves the maxima of its regions, and the next combines each `span`.
//
// `problem.a` is the source, `problem.b[0]` the target, and `problem.arrays[0]` has the scales.

DEVICE float team_maximum(float value) {
#pragma unroll
  for (u32 distance = 1; distance < WARP; distance *= 2)
    value = most(value, bit_cast<float>(ptx::shuffle(bit_cast<u32>(value), lane() ^ distance)));
  if constexpr (TEAM > WARP) {
    if (lane() == 0) ptx::store_shared(ptx::shared_base() + ptx::thread() / WARP * 4, value);
    ptx::sync_block();
#pragma unroll
    for (int i = 0; i < TEAM / WARP; ++i) value = most(value, ptx::load_shared<float>(ptx::shared_base() + i * 4));
  }
  return value;
}

KERNEL(Params) {
  const Problem& problem = params.problem;
  const u32 region = ptx::block() * (THREADS / TEAM) + ptx::thread() / TEAM, member = ptx::thread() % TEAM;
  if (region >= params.grid.tiles) return;
  const Work work = batched_tile(&problem, params.grid, region);  // Tiles of 1 by 1: it counts regions.
  const int top = work.m * params.rows, left = work.n * params.columns;
  const u32 rows = least(params.rows, problem.m - top), runs = least(params.columns, problem.n - left) / VECTOR;
  const u32 across = params.lanes_across, down = TEAM / across;
  auto each_run = [&](auto visit) {
#pragma unroll 2
    for (u32 row = member / across; row < rows; row += down)
#pragma unroll 2
      for (u32 run = member % across; run < runs; run += across) {
        const u64 source = address_of(problem.a, work.batch, top + row, left + run * VECTOR);
        visit(convert_all<float>(ptx::load_global<Vector<Source, VECTOR>>(source)), top + row, left + run * VECTOR);
      }
  };
  const u64 scale_address = address_of(problem.arrays[0], work.batch, work.m, work.n);
  ptx::await_previous_kernel();

  float scale = params.numbers[0];
  if constexpr (GIVEN) {
    if (problem.arrays[0].address) scale = ptx::load_global<float>(scale_address);
  } else {
    float largest = 0;
    if constexpr (COMBINES) {
      const u64 maxima = params.maxima + 4 * u64(region - region % params.span);
      for (int i = member; i < params.span; i += TEAM)
        largest = most(largest, ptx::load_global<float>(maxima + 4 * u64(i)));
    } else {
      each_run([&](const Vector<float, VECTOR>& values, int, int) {
#pragma unroll
        for (float value : values.at) largest = fabsf(value) <= 3.4028234e38f ? most(largest, fabsf(value)) : largest;
      });
    }
    largest = team_maximum(largest);
    if constexpr (MEASURES) {
      if (member == 0) ptx::store_global(params.maxima + 4 * u64(region), largest);
      return;
    }
    scale = largest == 0 ? 1 : most(largest / LARGEST, 1.17549435e-38f);
    if (member == 0 && (!COMBINES || region % params.span == 0)) ptx::store_global(scale_address, scale);
  }
  each_run([&](Vector<float, VECTOR> values, int row, int column) {
#pragma unroll
    for (float& value : values.at) value /= scale;
    ptx::store_global(address_of(problem.b[0], work.batch, row, column), convert_all<Target>(values));
  });
}

// Quantises an aligned matrix in tiles of 128 by 128, each read once for one pass or two.
//
// A thread holds a patch of 8 by 8. A pass has a scale for each of a tile's lines, which are its rows or its columns,
// or one for all. Threads leave their patches' maxima in shared memory, and one thread for each line turns them into a
// Quantizer there. A pass that TRANSPOSES turns its values in shared memory too, so that it stores whole cache lines.
// A thread that meets NaN, infinity or an extreme scale reads its patch again.

#include "operands/quantize.cuh"

constexpr int SIDE = QUANTIZED_BLOCK, PATCH = 8, PATCHES = SIDE / PATCH;
using PatchRow = Run<PATCH>;
// Where no warp needs another's values, each takes a tile of 16 rows. A block then covers long pieces of them.
constexpr int HEIGHT = Quantizing::HEIGHT;
constexpr bool BY_WARPS = HEIGHT < SIDE;

struct Patch {
  const Params& params;
  const Work work;
  const int down = ptx::thread() / PATCHES, across = ptx::thread() % PATCHES;
  const int top = work.m * HEIGHT + down * PATCH % HEIGHT, left = work.n * SIDE + across * PATCH;
  const int height = left < params.problem.n ? params.problem.m - top : 0;  // Rows from here on are outside.
  const u64 source = address_of(params.problem.a, work.batch, top, left);
  PatchRow rows[PATCH];
  u32 largest;

  DEVICE void load() {
#pragma unroll
    for (int i = 0; i < PATCH; ++i) rows[i] = PatchRow::load(source + i * params.problem.a.row_stride, i < height);
    u32 word = 0;
#pragma unroll
    for (int i = 0; i < PATCH; ++i) word = PatchRow::larger(word, rows[i].largest_word());
    largest = PatchRow::magnitude(word);
  }
  DEVICE float read_again(int row, int column) const {
    return Run<1>::load(source + row * params.problem.a.row_stride + column * sizeof(Source), row < height)[0];
  }
  DEVICE u32 largest_of_column(int column) const {
    constexpr int SHARING = PATCH / PatchRow::WORDS;
    u32 word = rows[0].word(column / SHARING);
#pragma unroll
    for (int i = 1; i < PATCH; ++i) word = PatchRow::larger(word, rows[i].word(column / SHARING));
    return PatchRow::magnitude(word, column % SHARING);
  }
};

template <class Pass, int I> struct TilePass {
  static constexpr bool BY_LINES = Pass::BY_ROWS || Pass::BY_COLUMNS;
  static constexpr int PITCH = Quantizing::MAXIMA_PITCH;

  const Patch& patch;
  const Problem& problem = patch.params.problem;
  const u32 quantizers = ptx::shared_base() + I * Quantizing::PASS_BYTES, maxima = quantizers + SIDE * 8,
            turned = ptx::shared_base() + Quantizing::PASSES * Quantizing::PASS_BYTES;
  const int first_line = (Pass::BY_COLUMNS ? patch.across : patch.down) * PATCH;

  DEVICE void measure() const {
    if constexpr (Pass::FINDS) {
      const u32 own = BY_LINES ? maxima + (Pass::BY_ROWS ? patch.across : patch.down) * PITCH + first_line * 4
                               : maxima + ptx::thread() * 4;
      if (patch.largest >= INFINITY_BITS) {
        u32 found = 0;
#pragma unroll 1
        for (int i = 0; i < PATCH * PATCH; ++i) {
          const int line = i / PATCH, along = i % PATCH;
          const float value = Pass::BY_ROWS ? patch.read_again(line, along) : patch.read_again(along, line);
          found = max_of(BY_LINES && !along ? 0 : found, bit_cast<u32>(counted<Target, Pass::GIVEN>(value)));
          ptx::store_shared(own + BY_LINES * line * 4, found);
        }
      } else if constexpr (BY_LINES) {
        Vector<u32, PATCH> found;
#pragma unroll
        for (int i = 0; i < PATCH; ++i)
          found[i] = Pass::BY_ROWS ? PatchRow::magnitude(patch.rows[i].largest_word()) : patch.largest_of_column(i);
        ptx::store_shared(own, found);
      } else {
        ptx::store_shared(own, patch.largest);
      }
    }
  }

  // Each pass has its own half of the threads for this, or half of each warp.
  DEVICE void settle() const {
    if ((BY_WARPS ? lane() / HEIGHT : ptx::thread() / SIDE) != I) return;
    const Work& work = patch.work;
    const int line = BY_WARPS ? ptx::thread() / WARP * HEIGHT + lane() : ptx::thread() % SIDE;
    const int row = Pass::BY_ROWS ? work.m * HEIGHT + line % HEIGHT : work.m / (SIDE / HEIGHT),
              column = Pass::BY_COLUMNS ? work.n * SIDE + line : work.n;
    const bool is_inside = row < problem.m && column < problem.n;
    float scale = is_inside ? given_scale<Pass, I>(patch.params, work.batch, row, column) : 1;
    if constexpr (Pass::FINDS) {
      u32 largest = 0;
#pragma unroll
      for (int i = 0; i < (BY_LINES ? PATCHES : Block::THREADS / WARP); ++i)
        largest = max_of(largest,
                         ptx::load_shared<u32>(maxima + (BY_LINES ? i * PITCH + line * 4 : (i * WARP + lane()) * 4)));
      if constexpr (!BY_LINES) largest = warp_maximum(largest);
      scale = outcome<Pass>(need_of<Target>(bit_cast<float>(largest)), scale);
      if (BY_LINES ? is_inside : line == 0)
        ptx::store_global(address_of(problem.arrays[2 * I], work.batch, row, column), scale);
    }
    if constexpr (Pass::ROUNDS) ptx::store_shared(quantizers + line * 8, Quantizer::of(scale));
  }

  // Where `turned` has 16 rows of a column. The swizzle spreads a warp's accesses over the banks.
  DEVICE u32 turned_at(int column, int chunk) const {
    return turned + column * SIDE + (chunk ^ column / PATCH % 8) * 16;
  }

  // A run is a row of the patch, or a column if the pass transposes.
  template <class Values> DEVICE void put(u64 target, int run, Values values) const {
    if constexpr (Pass::TRANSPOSES)
      ptx::store_shared(turned_at(patch.across * PATCH, patch.down / 2) + run * SIDE + patch.down % 2 * PATCH, values);
    else if (run < patch.height) ptx::store_global(target + run * problem.b[I].row_stride, values);
  }

  DEVICE void round() const {
    if constexpr (Pass::ROUNDS) {
      const auto own = ptx::load_shared<Vector<Quantizer, BY_LINES ? PATCH : 1>>(quantizers + first_line * 8);
      auto line_of = [](int row, int column) { return Pass::BY_ROWS ? row : Pass::BY_COLUMNS ? column : 0; };
      u64 target = address_of(problem.b[I], patch.work.batch, patch.top, patch.left);
      if constexpr (!Pass::TRANSPOSES) ptx::pin(target);  // Otherwise it is computed again for every row.
      bool is_quick = true;
#pragma unroll
      for (const Quantizer& each : own.at) is_quick &= each.is_quick(patch.largest);
      if (is_quick) {
#pragma unroll
        for (int run = 0; run < PATCH; ++run)
          put(target, run, round_run<Target, PATCH>([&](int i) {
                const int row = Pass::TRANSPOSES ? i : run, column = Pass::TRANSPOSES ? run : i;
                return own[line_of(row, column)].quick(patch.rows[row][column]);
              }));
      } else {
#pragma unroll 1
        for (int run = 0; run < PATCH; ++run) {
          u64 values = 0;
#pragma unroll 1
          for (int i = 0; i < PATCH; ++i) {
            const int row = Pass::TRANSPOSES ? i : run, column = Pass::TRANSPOSES ? run : i;
            const auto quantizer = ptx::load_shared<Quantizer>(quantizers + (first_line + line_of(row, column)) * 8);
            values |= u64(bit_cast<u8>(convert<Target>(any_quotient(patch.read_again(row, column), quantizer.scale))))
                      << 8 * i;
          }
          put(target, run, values);
        }
      }
      if constexpr (Pass::TRANSPOSES) store_turned();
    }
  }

  // The target's columns are padded to 16 bytes.
  DEVICE void store_turned() const {
    constexpr int CHUNKS = SIDE / 16, STEP = Block::THREADS / CHUNKS;
    const int chunk = ptx::thread() % CHUNKS, first = ptx::thread() / CHUNKS;
    const int row = patch.work.m * SIDE + chunk * 16, column = patch.work.n * SIDE + first;
    u64 target = address_of(problem.b[I], patch.work.batch, row, column);
    ptx::pin(target);
    ptx::sync_block();
#pragma unroll
    for (int i = 0; i < SIDE; i += STEP) {
      const auto values = ptx::load_shared<Vector<u32, 4>>(turned_at(first + i, chunk));
      if (row < problem.m && column + i < problem.n) ptx::store_global(target + i * problem.b[I].column_stride, values);
    }
  }
};

KERNEL(Params) {
  const u32 tile = ptx::block() * (SIDE / HEIGHT) + ptx::thread() / (Block::THREADS * HEIGHT / SIDE);
  if (BY_WARPS && tile >= params.grid.tiles) return;
  Patch patch = {params, piece_at<Quantizing::First>(params, tile)};
  auto each_pass = [&](auto visit) {
    visit(TilePass<Quantizing::First, 0>{patch});
    if constexpr (Quantizing::PASSES > 1) visit(TilePass<Quantizing::Last, 1>{patch});
  };
  auto meet = [] { BY_WARPS ? ptx::sync_warp() : ptx::sync_block(); };
  ptx::await_previous_kernel();
  patch.load();
  each_pass([](const auto& pass) { pass.measure(); });
  if (Quantizing::First::FINDS || Quantizing::Last::FINDS) meet();
  each_pass([](const auto& pass) { pass.settle(); });
  meet();
  each_pass([](const auto& pass) { pass.round(); });
}

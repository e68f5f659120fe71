// Loads a warp's fragments of one operand, for one instruction's worth of K, from shared memory.
//
// `Operand::mn(lane, value)` and `Operand::k(lane, value)` are generated from the instruction's
// layout. They say which element of the instruction's tile each of a thread's values is.

#include <A>
#include <B>
#include <Operands>

#include "operands/copy.cuh"

template <class Operand> struct Fragments {
  using Element = typename Operand::Element;
  using Fragment = typename Operand::Fragment;
  static constexpr int TILES = Operand::TILES, VALUES = Operand::VALUES;
  Vector<Fragment, TILES> tiles;

  DEVICE void load(u32 tile, u32 mn, u32 k) {
    if constexpr (Operand::LDMATRIX) load_as_matrices(tile, mn, k);
    else load_plainly(tile, mn, k);
    if constexpr (Operands::TF32) {
#pragma unroll
      for (int i = 0; i < TILES * VALUES; ++i) {
        auto& value = tiles[i / VALUES][i % VALUES];
        value = bit_cast<u32>(round_to_tf32(bit_cast<float>(value)));
      }
    }
  }

  // Each register is a matrix of 8 lines by 16 bytes, and 8 lanes give the addresses of its lines.
  DEVICE void load_as_matrices(u32 tile, u32 mn, u32 k) {
    constexpr int REGISTERS = sizeof(Fragment) / 4, ALL = TILES * REGISTERS, N = min_of(4, ALL & -ALL);
    const u32 matrix = lane() / 8 % N, line = lane() % 8, value = matrix % REGISTERS * (VALUES / REGISTERS);
    mn += matrix / REGISTERS * Operand::SPAN + Operand::mn(0, value) + (Operand::K_MAJOR ? line : 0);
    k += Operand::k(0, value) + (Operand::K_MAJOR ? 0 : line);
    Vector<Vector<u32, N>, ALL / N> loaded;
#pragma unroll
    for (int i = 0; i < ALL; i += N) {
      const int first = i % REGISTERS * (VALUES / REGISTERS);  // A fragment may take several loads.
      const u32 down = i / REGISTERS * Operand::SPAN + Operand::mn(0, first), along = Operand::k(0, first);
      loaded[i / N] = ptx::load_matrices<N, !Operand::K_MAJOR>(tile + tile_offset<Operand>(mn + down, k + along));
    }
    tiles = bit_cast<decltype(tiles)>(loaded);
  }

  // RUN values in a row lie side by side in shared memory. fp8 weights are widened only here, to A's type.
  DEVICE void load_plainly(u32 tile, u32 mn, u32 k) {
    using Run = Vector<Element, Operand::RUN>;
    const Places<Operand> places(tile, mn + Operand::mn(lane(), 0), k + Operand::k(lane(), 0));
#pragma unroll
    for (int t = 0; t < TILES; ++t) {
      Vector<Vector<A::Element, Operand::RUN>, VALUES / Operand::RUN> runs;
#pragma unroll
      for (int v = 0; v < VALUES; v += Operand::RUN)
        runs[v / Operand::RUN] = convert_all<A::Element>(
            ptx::load_shared<Run>(places.at(t * Operand::SPAN + Operand::mn(0, v), Operand::k(0, v))));
      tiles[t] = bit_cast<Fragment>(runs);
    }
  }
};

// What a math warp of the mixed mainloop holds: a slot for each of its bands of each B.

#include <Operands>
#include <Pipeline>
#include <Tile>

#include "operands/decoders/pairs.cuh"

// Warps stand along N, and then along K, where each takes a slice of every step.
constexpr u32 WARPS_N = Pipeline::TILE_WARPS / Pipeline::SLICES;
constexpr int SLOTS = Operands::BS * Pipeline::BANDS;
using Fragments = Fragment[SLOTS][Decoding::FRAGMENTS];
// Four for each 8 of the tile's rows: two adjacent rows, for one of the thread's columns and then for the other.
using Sums = float[Tile::M / 2];

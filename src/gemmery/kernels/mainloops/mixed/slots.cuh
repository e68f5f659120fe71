// What a math warp of the mixed mainloop holds: a slot for each of its bands of each B.

#include <Operands>
#include <Pipeline>
#include <Tile>

#include "operands/decoders/pairs.cuh"

constexpr int SLOTS = Operands::BS * Pipeline::BANDS;
using Fragments = Fragment[SLOTS][Decoding::FRAGMENTS];
// Four for each 8 of the tile's rows: two adjacent rows, for one of the thread's columns and then for the other.
using Sums = float[Tile::M / 2];

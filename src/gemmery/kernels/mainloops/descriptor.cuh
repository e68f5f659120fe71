// How wgmma is told where an operand lies in a stage of shared memory.

#include "operands/copy.cuh"

// Bits 0-13 hold the address, 16-29 the distance between chunks, and 32-45 that between groups of
// 8 lines, all in units of 16 bytes. Bit 62 selects the 128-byte swizzle.
template <class Operand> DEVICE u64 describe(u32 stage, u32 mn, u32 k) {
  constexpr u32 CHUNK = Operand::K_MAJOR ? 1 : Operand::LINES * Operand::PITCH / 16;
  const u32 start = (stage + Operand::OFFSET + tile_offset<Operand>(mn, 0)) / 16 & 0x3fff | CHUNK << 16;
  return u64(1) << 62 | u64(8 * Operand::PITCH / 16) << 32 | (start + tile_offset<Operand>(0, k) / 16);
}

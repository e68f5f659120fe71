// The ring of stages between a warp-specialised mainloop's load warps and its math warps.
//
// Each stage has two barriers. "Full" opens when its tiles have landed. "Empty" opens when every
// math warp of the cluster has read them, since one block's loads land in the others too.

#include <Operands>
#include <Pipeline>

#include "schedulers/order.cuh"

constexpr int WARPGROUP = 4 * WARP;

// An empty K range takes one stage, full of zeros. Clearing the accumulators in a branch of their
// own would make the compiler copy them from register to register.
DEVICE int stages_for(const Steps& steps) { return Operands::BLOCK_SCALED ? steps.count : max_of(steps.count, 1); }

struct Ring {
  // Where math warps load from a stage that this block's threads write, every lane arrives at "empty". One would do, but
  // racecheck does not follow an order from one lane to the others.
  static constexpr bool ALL_LANES_RELEASE = Operands::SIDE_ARRAYS || (Pipeline::THREAD_LOADS && Pipeline::MATH_WARPS_LOAD);

  u32 stage = 0, phase = 0;

  static DEVICE u32 barrier(u32 index) { return ptx::shared_base() + Pipeline::BARRIERS_OFFSET + 8 * index; }
  // Ping-pong: the barrier on which a warpgroup waits for its turn at the tensor cores.
  static DEVICE u32 turn(u32 group) { return barrier(2 * Pipeline::STAGES + group); }

  DEVICE u32 tiles() const { return ptx::shared_base() + stage * Pipeline::STAGE_BYTES; }
  DEVICE u32 full() const { return barrier(stage); }
  DEVICE u32 empty() const { return barrier(Pipeline::STAGES + stage); }

  static DEVICE void create() {
    if (!ptx::elect()) return;
#pragma unroll
    for (u32 stage = 0; stage < Pipeline::STAGES; ++stage) {
      const Ring ring = {stage, 0};
      ptx::barrier_init(ring.full(), Pipeline::LOAD_WARPS + Pipeline::COPY_WARPS * WARP);
      ptx::barrier_init(ring.empty(), Pipeline::TILE_WARPS * (CLUSTER + ALL_LANES_RELEASE * (WARP - 1)));
    }
    for (u32 group = 0; Pipeline::PINGPONG && group < 2; ++group) ptx::barrier_init(turn(group), Pipeline::TILE_WARPS);
    ptx::publish_barriers();
  }

  DEVICE void advance() {
    if (++stage == Pipeline::STAGES) stage = 0, phase ^= 1;
  }
  DEVICE void skip(u32 steps) {
    phase ^= (stage + steps) / Pipeline::STAGES & 1;
    stage = (stage + steps) % Pipeline::STAGES;
  }

  // A fresh barrier counts its previous phase as ended, so the first lap finds every stage empty.
  DEVICE void wait_empty() const { ptx::wait(empty(), phase ^ 1); }
  // The threads of the last COPY_WARPS load warps each arrive at "full" for their own copies.
  DEVICE void arrive_after_copies(u32 load_warp) const {
    if (Pipeline::COPY_WARPS > 0 && load_warp >= Pipeline::LOAD_WARPS - Pipeline::COPY_WARPS)
      ptx::arrive_after_copies(full());
  }
  DEVICE void wait_full() const {
    ptx::wait(full(), phase);
    if constexpr (Pipeline::THREAD_LOADS && Pipeline::WGMMA) ptx::fence_async();
  }
  // An arrival does not wait for the warp's own loads from the stage, and TMA can overtake them. So unless a wgmma has
  // taken what they loaded, a proxy fence must come first.
  DEVICE void release() const {
    if constexpr (Pipeline::A_IN_REGISTERS && !(ALL_LANES_RELEASE && CLUSTER == 1))
      ptx::sync_warp();  // One lane speaks for what all have read.
    if constexpr (ALL_LANES_RELEASE) {
      ptx::arrive(empty());
      if (CLUSTER > 1 && lane() < CLUSTER && lane() != ptx::block() % CLUSTER) ptx::arrive_at(empty(), lane());
    } else if constexpr (CLUSTER == 1) {
      if (lane() == 0) ptx::arrive(empty());
    } else {
      if (lane() < CLUSTER) ptx::arrive_at(empty(), lane());
    }
  }
};

// The first warpgroup loads, and leaves the registers that it can spare to the others, which multiply.
template <class Load, class Multiply> DEVICE void take_role(u32 warp_index, Load load, Multiply multiply) {
  if (warp_index < 4) {
    if constexpr (Pipeline::MATH_REGISTERS > 0) ptx::release_registers<Pipeline::LOAD_REGISTERS>();
    if (warp_index < Pipeline::LOAD_WARPS) load(warp_index);
  } else {
    if constexpr (Pipeline::MATH_REGISTERS > 0) ptx::claim_registers<Pipeline::MATH_REGISTERS>();
    multiply(warp_index - 4);
  }
}

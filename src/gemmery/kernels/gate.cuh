// Lets the GPU cancel a launch: unless a flag in memory has the wanted value, every block ends at once.
// gate.py puts this in the place of any kernel's KERNEL.

// Not by ptx::load_global. With that here, NVRTC 13.0 never finishes compiling some wgmma kernels.
DEVICE u32 flag_at(u64 address) { return *reinterpret_cast<const u32*>(address); }

#define GATED_KERNEL(Params)                                            \
  DEVICE void behind_gate(const Params& params);                        \
  struct Gated {                                                        \
    Params own;                                                         \
    u64 flag;                                                           \
    u32 wanted;                                                         \
  };                                                                    \
  KERNEL(Gated) {                                                       \
    ptx::await_previous_kernel();                                       \
    if (flag_at(params.flag) == params.wanted) behind_gate(params.own); \
  }                                                                     \
  DEVICE void behind_gate(const Params& params)

// Lets the GPU cancel a launch: unless a flag in memory has the wanted value, every block ends at once.
// gate.py puts this in the place of any kernel's KERNEL.

#define GATED_KERNEL(Params)                                                          \
  DEVICE void behind_gate(const Params& params);                                      \
  struct Gated {                                                                      \
    Params own;                                                                       \
    u64 flag;                                                                         \
    u32 wanted;                                                                       \
  };                                                                                  \
  KERNEL(Gated) {                                                                     \
    ptx::await_previous_kernel();                                                     \
    if (ptx::load_global<u32>(params.flag) == params.wanted) behind_gate(params.own); \
  }                                                                                   \
  DEVICE void behind_gate(const Params& params)

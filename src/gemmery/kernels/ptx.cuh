// All of gemmery's hand-written assembly, and its only access to memory. The emulator has a twin of
// this file, and replaces nothing else.
//
// Addresses are integers: u64 in global memory, u32 in shared memory. The MMA_* macros spell the
// kernel's one tensor-core instruction, and are generated.

#define KERNEL(Params)                                                          \
  extern "C" __global__ void __launch_bounds__(Block::THREADS, Block::RESIDENT) \
      KERNEL_NAME(const __grid_constant__ Params params)

extern __shared__ __attribute__((aligned(1024))) u8 dynamic_shared[];

namespace ptx {

// ---- Threads

DEVICE u32 thread() { return threadIdx.x; }
DEVICE u32 block() { return blockIdx.x; }
DEVICE u32 blocks() { return gridDim.x; }
// The size that the launch gave its clusters.
DEVICE u32 cluster_blocks() {
  u32 count;
  asm("mov.u32 %0, %%cluster_nctarank;" : "=r"(count));
  return count;
}

DEVICE void sync_warp() { __syncwarp(); }
DEVICE void sync_block() { __syncthreads(); }
// Waits until `threads` threads, in whole warps, have reached the barrier `name`, from 1 to 15.
DEVICE void sync_named(u32 name, u32 threads) { asm volatile("bar.sync %0, %1;" ::"r"(name), "r"(threads) : "memory"); }
// Without ORDERED it publishes only new barriers, and not ordinary stores, which is faster.
template <bool ORDERED = true> DEVICE void sync_cluster() {
  if constexpr (ORDERED) asm volatile("barrier.cluster.arrive;\nbarrier.cluster.wait;" ::: "memory");
  else asm volatile("barrier.cluster.arrive.relaxed;\nbarrier.cluster.wait;" ::: "memory");
}
DEVICE u32 shuffle(u32 value, u32 lane) { return __shfl_sync(~0u, value, lane); }
DEVICE u32 ballot(bool vote) { return __ballot_sync(~0u, vote); }
DEVICE int count_bits(u32 bits) { return __popc(bits); }

// True in one lane of the warp, the same one every time. All 32 lanes must call it.
DEVICE bool elect() {
#if __CUDA_ARCH__ >= 900
  u32 elected;
  asm volatile("{.reg .pred p;\nelect.sync _|p, 0xffffffff;\nselp.b32 %0, 1, 0, p;}" : "=r"(elected));
  return elected;
#else
  sync_warp();
  return thread() % WARP == 0;
#endif
}

template <int COUNT> DEVICE void release_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT));
}
template <int COUNT> DEVICE void claim_registers() { asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT)); }

// A kernel may start before the one ahead of it in the stream has ended. It touches global memory
// only after this call, which also lets the next kernel start its own set-up.
DEVICE void await_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;\ngriddepcontrol.launch_dependents;" ::: "memory");
#endif
}

// ---- Memory

// Every value moves as the widest words that its alignment allows, whatever its elements are.
template <int BYTES> struct Word;
template <> struct Word<1> {
  using Type = u8;
};
template <> struct Word<2> {
  using Type = u16;
};
template <> struct Word<4> {
  using Type = u32;
};
template <> struct Word<8> {
  using Type = uint2;
};
template <> struct Word<16> {
  using Type = uint4;
};
template <class T> using WordOf = typename Word<alignof(T)>::Type;

template <class T> DEVICE T read(const void* place) {
  Vector<WordOf<T>, sizeof(T) / alignof(T)> words;
#pragma unroll
  for (int i = 0; i < sizeof(T) / alignof(T); ++i) words[i] = static_cast<const WordOf<T>*>(place)[i];
  return bit_cast<T>(words);
}
template <class T> DEVICE void write(void* place, T value) {
  const auto words = bit_cast<Vector<WordOf<T>, sizeof(T) / alignof(T)>>(value);
#pragma unroll
  for (int i = 0; i < sizeof(T) / alignof(T); ++i) static_cast<WordOf<T>*>(place)[i] = words[i];
}

// In a cluster, the upper bits of a shared address name the block, and must be kept.
DEVICE u32 shared_base() { return u32(__cvta_generic_to_shared(dynamic_shared)); }

// If they can see how an address was computed, NVRTC 12.6 and 13.0 never finish some streaming and gated kernels.
// Hiding it costs others registers.
DEVICE void* global_place(u64 address) {
#ifdef HIDES_ADDRESSES
  asm("" : "+l"(address));
#endif
  return __cvta_global_to_generic(address);
}
template <class T> DEVICE const T* global_pointer(u64 address) { return static_cast<const T*>(global_place(address)); }
template <class T> DEVICE T load_global(u64 address) { return read<T>(global_place(address)); }
template <class T> DEVICE T load_shared(u32 address) { return read<T>(__cvta_shared_to_generic(address)); }
template <class T> DEVICE void store_global(u64 address, T value) { write(global_place(address), value); }
// Where the compiler sees that the words are floats, it stores them one by one.
template <int N> DEVICE void store_global(u64 address, Vector<float, N> values) {
  auto words = bit_cast<Vector<u32, N>>(values);
#pragma unroll
  for (u32& word : words.at) asm("" : "+r"(word));
  store_global(address, words);
}
template <class T> DEVICE void store_shared(u32 address, T value) { write(__cvta_shared_to_generic(address), value); }
DEVICE u32 atomic_add(u64 address, u32 value) { return atomicAdd(static_cast<u32*>(global_place(address)), value); }
DEVICE void prefetch(u64 address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }
// Every write passes through the L2 cache, so this need not wait for the previous kernel.
DEVICE void prefetch_early(u64 address) { prefetch(address); }

// N matrices of 8 rows by 16 bytes. Lane 8i + r gives the address of row r of matrix i.
#define LDMATRIX(shape, operands, ...)                                            \
  if constexpr (TRANSPOSE)                                                        \
    asm volatile("ldmatrix.sync.aligned.m8n8" shape ".trans.shared.b16 " operands \
                 : __VA_ARGS__                                                    \
                 : "r"(row)                                                       \
                 : "memory");                                                     \
  else asm volatile("ldmatrix.sync.aligned.m8n8" shape ".shared.b16 " operands : __VA_ARGS__ : "r"(row) : "memory")
template <int N, bool TRANSPOSE> DEVICE Vector<u32, N> load_matrices(u32 row) {
  Vector<u32, N> r;
  if constexpr (N == 1) {
    LDMATRIX(".x1", "{%0}, [%1];", "=r"(r[0]));
  } else if constexpr (N == 2) {
    LDMATRIX(".x2", "{%0, %1}, [%2];", "=r"(r[0]), "=r"(r[1]));
  } else {
    LDMATRIX(".x4", "{%0, %1, %2, %3}, [%4];", "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3]));
  }
  return r;
}
#define STMATRIX(shape, operands, ...)                                                                                \
  if constexpr (TRANSPOSE)                                                                                            \
    asm volatile("stmatrix.sync.aligned.m8n8" shape ".trans.shared.b16 " operands::"r"(row), __VA_ARGS__ : "memory"); \
  else asm volatile("stmatrix.sync.aligned.m8n8" shape ".shared.b16 " operands::"r"(row), __VA_ARGS__ : "memory")
template <int N, bool TRANSPOSE> DEVICE void store_matrices(u32 row, const Vector<u32, N>& r) {
  if constexpr (N == 2) {
    STMATRIX(".x2", "[%0], {%1, %2};", "r"(r[0]), "r"(r[1]));
  } else {
    STMATRIX(".x4", "[%0], {%1, %2, %3, %4};", "r"(r[0]), "r"(r[1]), "r"(r[2]), "r"(r[3]));
  }
}

// ---- Asynchronous copies by threads (cp.async)

// Unless `valid`, it reads nothing and writes zeros.
#define CP_ASYNC(cache)                                                             \
  asm volatile(                                                                     \
      "{.reg .pred skip;\nsetp.eq.b32 skip, %2, 0;\n"                               \
      "cp.async." cache ".shared.global.L2::128B [%0], [%1], %3, skip;}" ::"r"(to), \
      "l"(from), "r"(valid), "n"(BYTES)                                             \
      : "memory")
template <int BYTES> DEVICE void copy_async(u32 to, u64 from, u32 valid) {
  if constexpr (BYTES == 16) CP_ASYNC("cg");
  else CP_ASYNC("ca");
}
DEVICE void commit_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}
template <int PENDING> DEVICE void wait_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
#endif
}

// ---- Barriers in shared memory (mbarrier)

DEVICE void barrier_init(u32 barrier, u32 count) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(count) : "memory");
}
DEVICE void publish_barriers() {
#if __CUDA_ARCH__ >= 900
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
#endif
}
DEVICE void arrive(u32 barrier) { asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory"); }
DEVICE void arrive_expecting(u32 barrier, u32 bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes) : "memory");
}
// Arrives at the same barrier in another block of the cluster.
DEVICE void arrive_at(u32 barrier, u32 rank) {
  asm volatile(
      "{.reg .b32 remote;\nmapa.shared::cluster.u32 remote, %0, %1;\n"
      "mbarrier.arrive.shared::cluster.b64 _, [remote];}" ::"r"(barrier),
      "r"(rank)
      : "memory");
}
// Stores 16 bytes at the same place in a block of the cluster, and counts them at the same barrier there.
DEVICE void send(u32 address, const Vector<u32, 4>& words, u32 barrier, u32 rank) {
  asm volatile(
      "{.reg .b32 to, signal;\nmapa.shared::cluster.u32 to, %0, %2;\nmapa.shared::cluster.u32 signal, %1, %2;\n"
      "st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [to], {%3, %4, %5, %6}, [signal];}" ::"r"(address),
      "r"(barrier), "r"(rank), "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3])
      : "memory");
}
// Arrives once this thread's copy_async calls so far have landed.
DEVICE void arrive_after_copies(u32 barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(barrier) : "memory");
}
#if __CUDA_ARCH__ >= 900
#define POLL "try_wait"
#else
#define POLL "test_wait"
#endif
// Waits until the phase of this parity has ended.
DEVICE void wait(u32 barrier, u32 parity) {
  asm volatile("{.reg .pred done;\nretry:\nmbarrier." POLL
               ".parity.shared::cta.b64 done, [%0], %1;\n"
               "@!done bra retry;}" ::"r"(barrier),
               "r"(parity)
               : "memory");
}

// ---- TMA. Coordinates go from the innermost axis outwards.

// Orders ordinary accesses to shared memory before those of TMA and of wgmma.
DEVICE void fence_async() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }
DEVICE void prefetch_map(const TensorMap& map) { asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory"); }

// Operands: %0 box, %1 map, %2 barrier, %3 mask, %4... coordinates. No copy names a cache policy: loads that name
// evict_normal are not merged with those of neighbouring blocks, and take up to twice as long.
#define TMA(dimensions, coordinates, before, after, ...)                                                      \
  asm volatile("cp.async.bulk." dimensions before " [%1, {" coordinates "}]" after ";" ::"r"(box), "l"(&map), \
               "r"(barrier), "h"(mask), "r"(at[0]), "r"(at[1]), __VA_ARGS__                                   \
               : "memory")
#define TMA_BY_RANK(verb, before, after)                                                                        \
  if constexpr (RANK == 3) TMA(verb "tensor.3d", "%4, %5, %6", before, after, "r"(at[2]));                      \
  else if constexpr (RANK == 4) TMA(verb "tensor.4d", "%4, %5, %6, %7", before, after, "r"(at[2]), "r"(at[3])); \
  else TMA(verb "tensor.5d", "%4, %5, %6, %7, %8", before, after, "r"(at[2]), "r"(at[3]), "r"(at[4]))

template <int RANK> DEVICE void load_box(u32 box, const TensorMap& map, const Vector<int, RANK>& at, u32 barrier) {
  const u16 mask = 0;
  TMA_BY_RANK("", ".shared::cluster.global.mbarrier::complete_tx::bytes [%0],", ", [%2]");
}
// Loads into the same place, and signals the same barrier, in each block whose bit is set in `mask`.
template <int RANK>
DEVICE void multicast_box(u32 box, const TensorMap& map, const Vector<int, RANK>& at, u32 barrier, u16 mask) {
  TMA_BY_RANK("", ".shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster [%0],", ", [%2], %3");
}
// Brings a box as far as the L2 cache. Every write passes through that cache, so this need not wait for the previous
// kernel.
template <int RANK> DEVICE void prefetch_box(const TensorMap& map, const Vector<int, RANK>& at) {
  const u32 box = 0, barrier = 0;
  const u16 mask = 0;
  TMA_BY_RANK("prefetch.", ".L2.global", "");
}
template <int RANK> DEVICE void store_box(u32 box, const TensorMap& map, const Vector<int, RANK>& at) {
  const u32 barrier = 0;
  const u16 mask = 0;
  TMA_BY_RANK("", ".global.shared::cta.bulk_group", ", [%0]");
}
DEVICE void commit_stores() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }
// Waits until all but the latest PENDING groups of stores have read their shared memory.
template <int PENDING> DEVICE void wait_stores() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(PENDING) : "memory");
}

// ---- Tensor cores

#ifdef MMA_NAME
template <class D, class A, class B> DEVICE void mma(D& d, const A& a, const B& b) {
  asm volatile(MMA_NAME " " MMA_OPERANDS ";" : MMA_OUTPUTS : MMA_INPUTS);
}
// `b` describes a tile in shared memory. So does `a`, unless it is four registers. Without `accumulate`, d's old
// contents are ignored.
template <class D, class A> DEVICE void wgmma(D& d, const A& a, u64 b, u32 accumulate) {
  asm volatile("{.reg .pred accumulate;\nsetp.ne.b32 accumulate, " MMA_ACCUMULATE ", 0;\n" MMA_NAME " " MMA_OPERANDS
               ";}"
               : MMA_OUTPUTS
               : MMA_INPUTS);
}
#endif
// Before 12.9, ptxas serialises every wgmma whose accumulators start undefined (C7515), though it ignores them.
constexpr bool NEEDS_DEFINED_ACCUMULATORS = __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ < 1209;
DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int PENDING> DEVICE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}
// Keeps the compiler from moving a use of an accumulator above the wait for it.
DEVICE void pin(float& value) { asm volatile("" : "+f"(value)::"memory"); }
DEVICE void pin(u32& value) { asm volatile("" : "+r"(value)::"memory"); }
DEVICE void pin(u64& value) { asm volatile("" : "+l"(value)::"memory"); }
DEVICE void pin(int& value) { asm volatile("" : "+r"(value)::"memory"); }

// ---- Numbers

DEVICE float f16_to_float(u16 bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}
// Two of NVIDIA's fp8 values, as two f16 values. It is exact.
#if __CUDA_ARCH__ >= 890
constexpr bool WIDENS_FP8 = true;
#else
constexpr bool WIDENS_FP8 = false;
#endif
template <bool E4M3> DEVICE u32 widen_fp8_pair(u16 pair) {
  u32 halves;
  if constexpr (E4M3) asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(pair));
  else asm("cvt.rn.f16x2.e5m2x2 %0, %1;" : "=r"(halves) : "h"(pair));
  return halves;
}
// The other way, where WIDENS_FP8 too. It rounds to nearest even, and even infinity saturates.
template <bool E4M3> DEVICE u16 to_fp8_pair(float low, float high) {
  u16 pair;
  if constexpr (E4M3) asm("cvt.rn.satfinite.e4m3x2.f32 %0, %2, %1;" : "=h"(pair) : "f"(low), "f"(high));
  else asm("cvt.rn.satfinite.e5m2x2.f32 %0, %2, %1;" : "=h"(pair) : "f"(low), "f"(high));
  return pair;
}
// Both round to nearest even, and put `low` in the lower half.
DEVICE u32 to_f16_pair(float low, float high) {
  u32 pair;
#if __CUDA_ARCH__ >= 800
  asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
#else
  asm("{.reg .b16 l, h;\ncvt.rn.f16.f32 l, %1;\ncvt.rn.f16.f32 h, %2;\nmov.b32 %0, {l, h};}"
      : "=r"(pair)
      : "f"(low), "f"(high));
#endif
  return pair;
}
DEVICE u32 to_bf16_pair(float low, float high) {
#if __CUDA_ARCH__ >= 800
  u32 pair;
  asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
  return pair;
#else
  auto round = [](float value) {
    const u32 bits = bit_cast<u32>(value);
    return value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  };
  return round(low) | round(high) << 16;
#endif
}

// a·b + c in each half, as f16 or as bf16. Subnormals are kept. If the result shared c's register, ptxas would
// serialise any wgmma that takes it (C7513).
template <bool F16> DEVICE u32 fma_pair(u32 a, u32 b, u32 c) {
  u32 d;
  if constexpr (F16) {
    asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(d) : "r"(a), "r"(b), "r"(c));
  } else {
#if __CUDA_ARCH__ >= 800
    asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(d) : "r"(a), "r"(b), "r"(c));
#else
    auto half = [](u32 pair, int i) { return bit_cast<float>(pair >> 16 * i << 16); };
    d = to_bf16_pair(fmaf(half(a, 0), half(b, 0), half(c, 0)), fmaf(half(a, 1), half(b, 1), half(c, 1)));
#endif
  }
  return d;
}
// One half of a pair, twice. The instruction that takes it does this for nothing.
DEVICE u32 both(u32 pair, int half) {
  u32 same;
  if (half) asm("{.reg .b16 l, h;\nmov.b32 {l, h}, %1;\nmov.b32 %0, {h, h};}" : "=r"(same) : "r"(pair));
  else asm("{.reg .b16 l, h;\nmov.b32 {l, h}, %1;\nmov.b32 %0, {l, l};}" : "=r"(same) : "r"(pair));
  return same;
}
// (value & mask) | others, in one instruction even where both are constants.
DEVICE u32 mask_or(u32 value, u32 mask, u32 others) {
  u32 bits;
  asm("lop3.b32 %0, %1, %2, %3, 0xea;" : "=r"(bits) : "r"(value), "r"(mask), "r"(others));
  return bits;
}
// Two bytes, each in a half of its own.
DEVICE u32 spread_bytes(u16 pair) { return __byte_perm(pair, 0, 0x4140); }
DEVICE u16 low_bytes(u32 low, u32 high) { return __byte_perm(low, high, 0x40); }
// The lower halves of both, or the upper ones.
DEVICE u32 pick_halves(u32 low, u32 high, int half) { return __byte_perm(low, high, half ? 0x7632 : 0x5410); }
// Unlike fmaxf, it keeps NaN. It needs sm_80.
DEVICE float max_or_nan(float a, float b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}
// The larger in each half, as unsigned integers.
DEVICE u32 max_pair(u32 a, u32 b) { return __vmaxu2(a, b); }

// Both are within two units in the last place, and flush subnormal results to zero.
DEVICE float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
DEVICE float fast_reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
// 1 / x, correctly rounded, for x from 2^-100 to 2^100. These are the instructions of a division without its branch.
DEVICE float reciprocal(float x) {
  const float estimate = fast_reciprocal(x);
  return fmaf(estimate, -fmaf(x, estimate, -1), estimate);
}

}  // namespace ptx

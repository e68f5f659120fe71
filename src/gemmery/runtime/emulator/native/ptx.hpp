// The host's twin of kernels/ptx.cuh, which explains each function.

static Machine* machine;

#define KERNEL(Params)                                                  \
  static void run_kernel(const Params& params);                         \
  extern "C" void gemmery_enter(Machine* running, const void* params) { \
    machine = running;                                                  \
    run_kernel(*static_cast<const Params*>(params));                    \
  }                                                                     \
  static void run_kernel(const Params& params)

namespace ptx {

inline u32 thread() { return machine->thread; }
inline u32 block() { return machine->block; }
inline u32 blocks() { return machine->blocks; }
inline u32 cluster_blocks() { return machine->cluster_blocks; }

inline void sync_warp() { machine->sync_warp(); }
inline void sync_block() { machine->sync_named(0, 0); }
inline void sync_named(u32 name, u32 threads) { machine->sync_named(name, threads); }
template <bool ORDERED = true> void sync_cluster() { machine->sync_cluster(); }
inline u32 shuffle(u32 value, u32 lane) { return machine->shuffle(value, lane); }
inline u32 ballot(bool vote) { return machine->ballot(vote); }
inline int count_bits(u32 bits) { return __builtin_popcount(bits); }
inline bool elect() {
  sync_warp();
  return thread() % WARP == 0;
}

template <int COUNT> void release_registers() { machine->require_arch(90, "setmaxnreg"); }
template <int COUNT> void claim_registers() { machine->require_arch(90, "setmaxnreg"); }
inline void await_previous_kernel() { machine->await_previous_kernel(); }

inline u32 shared_base() { return machine->rank << Machine::RANK_SHIFT | Machine::SHARED_BASE; }

template <class T> T read(const void* place) {
  T value;
  __builtin_memcpy(&value, place, sizeof(T));
  return value;
}
template <class T> const T* global_pointer(u64 address) {
  return static_cast<const T*>(machine->global(address, sizeof(T), alignof(T), false));
}
template <class T> T load_global(u64 address) {
  return read<T>(machine->global(address, sizeof(T), alignof(T), false));
}
template <class T> T load_shared(u32 address) {
  return read<T>(machine->shared(address, sizeof(T), alignof(T), false));
}
template <class T> void store_global(u64 address, const T& value) {
  __builtin_memcpy(machine->global(address, sizeof(T), alignof(T), true), &value, sizeof(T));
}
template <class T> void store_shared(u32 address, const T& value) {
  __builtin_memcpy(machine->shared(address, sizeof(T), alignof(T), true), &value, sizeof(T));
}
// Fibers switch only inside the machine's waits, so nothing can come between the two accesses.
inline u32 atomic_add(u64 address, u32 value) {
  const u32 before = load_global<u32>(address);
  store_global(address, before + value);
  return before;
}
inline void prefetch(u64 address) { machine->global(address, 1, 1, false); }
inline void prefetch_early(u64) {}

template <int N, bool TRANSPOSE> Vector<u32, N> load_matrices(u32 row) {
  Vector<u32, N> registers;
  machine->move_matrices(row, N, TRANSPOSE, false, registers.at);
  return registers;
}
template <int N, bool TRANSPOSE = false> void store_matrices(u32 row, Vector<u32, N> registers) {
  machine->move_matrices(row, N, TRANSPOSE, true, registers.at);
}

template <int BYTES> void copy_async(u32 to, u64 from, u32 valid) {
  machine->copy_async(to, from, BYTES, valid ? BYTES : 0);
}
inline void commit_copies() { machine->commit_copies(); }
template <int PENDING> void wait_copies() { machine->wait_copies(PENDING); }

inline void barrier_init(u32 barrier, u32 count) { machine->barrier_init(barrier, count); }
inline void publish_barriers() {}
inline void arrive(u32 barrier) { machine->arrive(barrier, -1, 0); }
inline void arrive_expecting(u32 barrier, u32 bytes) { machine->arrive(barrier, -1, bytes); }
inline void arrive_at(u32 barrier, u32 rank) { machine->arrive(barrier, rank, 0); }
inline void send(u32 address, const Vector<u32, 4>& words, u32 barrier, u32 rank) {
  machine->send(address, words.at, barrier, rank);
}
inline void arrive_after_copies(u32 barrier) { machine->arrive_after_copies(barrier); }
inline void wait(u32 barrier, u32 parity) { machine->wait(barrier, parity); }

inline void fence_async() { machine->fence_async(); }
inline void prefetch_map(const TensorMap&) {}
template <int RANK> void load_box(u32 box, const TensorMap& map, const Vector<int, RANK>& at, u32 barrier) {
  machine->load_box(box, &map, at.at, RANK, barrier, 0);
}
template <int RANK>
void multicast_box(u32 box, const TensorMap& map, const Vector<int, RANK>& at, u32 barrier, u16 mask) {
  machine->load_box(box, &map, at.at, RANK, barrier, mask);
}
template <int RANK> void prefetch_box(const TensorMap&, const Vector<int, RANK>&) {}
template <int RANK> void store_box(u32 box, const TensorMap& map, const Vector<int, RANK>& at) {
  machine->store_box(box, &map, at.at, RANK);
}
inline void commit_stores() { machine->commit_stores(); }
template <int PENDING> void wait_stores() { machine->wait_stores(PENDING); }

#ifdef MMA_NAME
template <class D, class A, class B> void mma(D& d, const A& a, const B& b) { machine->mma(MMA_NAME, &d, &a, &b); }
template <class D> void wgmma(D& d, u64 a, u64 b, u32 accumulate) {
  machine->wgmma(MMA_NAME, MMA_OPERANDS, &d, nullptr, a, b, accumulate);
}
template <class D> void wgmma(D& d, const Vector<u32, 4>& a, u64 b, u32 accumulate) {
  machine->wgmma(MMA_NAME, MMA_OPERANDS, &d, &a, 0, b, accumulate);
}
#endif
constexpr bool NEEDS_DEFINED_ACCUMULATORS = false;
inline void wgmma_fence() {}
inline void wgmma_commit() { machine->wgmma_commit(); }
template <int PENDING> void wgmma_wait() { machine->wgmma_wait(PENDING); }
template <class T> void pin(T&) {}

inline float f16_to_float(u16 bits) { return machine->from_f16(bits); }
constexpr bool WIDENS_FP8 = true;
template <bool E4M3> u32 widen_fp8_pair(u16 pair) {
  auto widen = [](u32 code) -> u32 {
    if (!E4M3) return code << 8;
    if (code % 128 == 127) return 0x7fff;
    return machine->to_half(256 * machine->from_f16(code / 128 << 15 | code % 128 << 7), 10);
  };
  return widen(pair % 256) | widen(pair / 256) << 16;
}
template <bool E4M3> u16 to_fp8_pair(float low, float high) {
  constexpr int MANTISSA = E4M3 ? 3 : 2, BIAS = E4M3 ? 7 : 15;
  auto narrow = [](float value) -> u32 {
    if (value != value) return 0x7f;
    const float magnitude = fminf(fabsf(value), E4M3 ? 448 : 57344);
    const int exponent = max_of(ilogbf(magnitude), 1 - BIAS);
    const int steps = int(nearbyintf(ldexpf(magnitude, MANTISSA - exponent)));
    return bit_cast<u32>(value) >> 31 << 7 | ((exponent + BIAS - 1 << MANTISSA) + steps);
  };
  return narrow(low) | narrow(high) << 8;
}
inline u32 to_f16_pair(float low, float high) {
  return machine->to_half(low, 10) | u32(machine->to_half(high, 10)) << 16;
}
inline u32 to_bf16_pair(float low, float high) {
  return machine->to_half(low, 7) | u32(machine->to_half(high, 7)) << 16;
}
// The product is exact in a float. So is the sum, wherever kernels use this.
template <bool F16> u32 fma_pair(u32 a, u32 b, u32 c) {
  auto half = [](u32 pair, int i) {
    return F16 ? f16_to_float(pair >> 16 * i) : bit_cast<float>(pair >> 16 * i << 16);
  };
  const float low = fmaf(half(a, 0), half(b, 0), half(c, 0)), high = fmaf(half(a, 1), half(b, 1), half(c, 1));
  return F16 ? to_f16_pair(low, high) : to_bf16_pair(low, high);
}
inline u32 both(u32 pair, int half) { return (pair >> 16 * half & 0xffff) * 0x10001; }
inline u32 mask_or(u32 value, u32 mask, u32 others) { return (value & mask) | others; }
inline u32 spread_bytes(u16 pair) { return pair % 256 | pair / 256 << 16; }
inline u16 low_bytes(u32 low, u32 high) { return low % 256 | high % 256 << 8; }
inline u32 pick_halves(u32 low, u32 high, int half) { return (low >> 16 * half & 0xffff) | high >> 16 * half << 16; }
inline float max_or_nan(float a, float b) { return a != a || b != b ? bit_cast<float>(0x7fffffff) : fmaxf(a, b); }
inline u32 max_pair(u32 a, u32 b) { return max_of(a & 0xffff, b & 0xffff) | max_of(a >> 16, b >> 16) << 16; }
inline float fast_exp2(float x) { return exp2f(x); }
inline float fast_reciprocal(float x) { return 1 / x; }
inline float reciprocal(float x) { return 1 / x; }

}  // namespace ptx

// What a kernel can ask of the emulated GPU. Each kernel is compiled against this interface, and the
// runtime, which is built once, implements it.

#include <math.h>

struct Machine {
  // Of the thread that is running.
  unsigned thread = 0, block = 0, blocks = 0, rank = 0, cluster_blocks = 1;

  static constexpr unsigned SHARED_BASE = 1024;  // The hardware keeps the first KiB, too.
  static constexpr unsigned RANK_SHIFT = 24;     // A shared address names its block of the cluster from this bit on.

  virtual void sync_warp() = 0;
  virtual void sync_named(unsigned name, unsigned threads) = 0;
  virtual void sync_cluster() = 0;
  virtual unsigned shuffle(unsigned value, unsigned lane) = 0;
  virtual unsigned ballot(bool vote) = 0;
  virtual void await_previous_kernel() = 0;
  virtual void require_arch(unsigned least, const char* what) = 0;

  // Each checks an access, and gives the host's pointer for it.
  virtual void* global(unsigned long long address, unsigned bytes, unsigned alignment, bool writing) = 0;
  virtual void* shared(unsigned address, unsigned bytes, unsigned alignment, bool writing) = 0;
  virtual void fence_async() = 0;

  virtual void barrier_init(unsigned barrier, unsigned count) = 0;
  virtual void arrive(unsigned barrier, int rank, unsigned expected_bytes) = 0;  // Rank -1 is this block.
  virtual void send(unsigned address, const void* bytes, unsigned barrier, unsigned rank) = 0;
  virtual void wait(unsigned barrier, unsigned parity) = 0;

  virtual void copy_async(unsigned to, unsigned long long from, unsigned bytes, unsigned valid) = 0;
  virtual void commit_copies() = 0;
  virtual void wait_copies(unsigned pending) = 0;
  virtual void arrive_after_copies(unsigned barrier) = 0;
  virtual void load_box(unsigned box, const void* map, const int* at, int rank, unsigned barrier, unsigned mask) = 0;
  virtual void store_box(unsigned box, const void* map, const int* at, int rank) = 0;
  virtual void commit_stores() = 0;
  virtual void wait_stores(unsigned pending) = 0;

  // The instructions are known only by their PTX spelling.
  virtual void move_matrices(unsigned row, int count, bool transpose, bool storing, unsigned* registers) = 0;
  virtual void mma(const char* name, void* d, const void* a, const void* b) = 0;
  virtual void wgmma(const char* name, const char* operands, void* d, const void* a_registers, unsigned long long a,
                     unsigned long long b, bool accumulate) = 0;
  virtual void wgmma_commit() = 0;
  virtual void wgmma_wait(unsigned pending) = 0;

  virtual float from_f16(unsigned short bits) = 0;
  // Rounds to nearest even, in a 16-bit IEEE format with this many mantissa bits.
  virtual unsigned short to_half(float value, int mantissa) = 0;

 protected:
  ~Machine() = default;
};

// ldmatrix, stmatrix, mma.sync and wgmma, with the layouts of NVIDIA's PTX ISA.
//
// Products are exact, and an instruction's sum is rounded to nearest. The hardware cuts bits off
// instead, so only sums that are exact agree with it bit for bit.

class TensorCores final : public Copies {
  struct Place {
    int row, column;
  };
  struct Wgmma {
    void* d[32];
    const void* a_registers[32];  // Null where `a` is a descriptor.
    u64 a, b;
    bool accumulate, transpose_a, transpose_b;
    u32 group;
  };
  struct InFlight {
    std::deque<Wgmma> queue;
    u32 groups = 0;
  };
  std::vector<InFlight> in_flight;  // For each warp.
  std::unique_ptr<Instruction> parsed;

  const Instruction& instruction(const char* name) {
    if (!parsed) parsed = std::make_unique<Instruction>(name);
    return *parsed;
  }

  // In the ISA's terms, groupID is lane / 4 and threadID_in_group is lane % 4. `packed` elements share a register.
  static Place place_in_a(int lane, int i, int m, int packed) {
    const int reg = i / packed, halves = m / 8;
    return {lane / 4 + 8 * (reg % halves), (lane % 4 + 4 * (reg / halves)) * packed + i % packed};
  }
  static Place place_in_b(int lane, int i, int packed) {
    return {(lane % 4 + 4 * (i / packed)) * packed + i % packed, lane / 4};
  }
  static Place place_in_d(int lane, int i) { return {lane / 4 + 8 * (i / 2 % 2), 8 * (i / 4) + lane % 4 * 2 + i % 2}; }

  // Each "quad pair", lanes 4q to 4q+3 and the same 16 higher, does an 8x8x4 product of its own.
  template <class Lanes> static void volta_mma(const Instruction& op, Lanes lanes) {
    for (int lane = 0; lane < 32; ++lane)
      for (int i = 0; i < 8; ++i) {
        const bool half = op.d.kind == Format::F16;
        const int row = (half ? lane % 4 : (lane & 1) + (i & 2)) + lane / 16 * 4,
                  column = half ? i : (i & 4) + (lane & 2) + (i & 1);
        auto holder = [&](int index) { return (lane & 12) + index % 4 + index / 4 * 16; };
        double sum = op.d.get(lanes(lane).d, i);
        for (int k = 0; k < 4; ++k) sum += op.a.get(lanes(holder(row)).a, k) * op.b.get(lanes(holder(column)).b, k);
        op.d.set(lanes(lane).d, i, sum);
      }
  }

  template <class Lanes> static void warp_mma(const Instruction& op, Lanes lanes) {
    double a[16][32], b[32][8];
    const int packed = std::max(1, 4 / op.a.bytes);
    for (int lane = 0; lane < 32; ++lane) {
      for (int i = 0; i < op.m * op.k / 32; ++i) {
        const Place at = place_in_a(lane, i, op.m, packed);
        a[at.row][at.column] = op.a.get(lanes(lane).a, i);
      }
      for (int i = 0; i < op.n * op.k / 32; ++i) {
        const Place at = place_in_b(lane, i, packed);
        b[at.row][at.column] = op.b.get(lanes(lane).b, i);
      }
    }
    for (int lane = 0; lane < 32; ++lane)
      for (int i = 0; i < op.m * op.n / 32; ++i) {
        const Place at = place_in_d(lane, i);
        double sum = op.d.get(lanes(lane).d, i);
        for (int k = 0; k < op.k; ++k) sum += a[at.row][k] * b[k][at.column];
        op.d.set(lanes(lane).d, i, sum);
      }
  }

  // Reads `count` rows from `first` on, of the matrix that a descriptor gives, into tile[k][row].
  void read_tile(u64 descriptor, bool transposed, Format format, int first, int count, int depth, float (*tile)[256]) {
    const u32 start = (descriptor & 0x3fff) * 16, leading = (descriptor >> 16 & 0x3fff) * 16,
              stride = (descriptor >> 32 & 0x3fff) * 16;
    if (descriptor >> 62 == 0 || descriptor >> 49 & 7)
      fail("wgmma descriptor 0x%llx has no swizzle, or a base offset: neither is modelled", descriptor);
    const u32 width = 256 >> (descriptor >> 62), per_piece = 16 / format.bytes;
    for (int row = 0; row < count; row += transposed ? per_piece : 1)
      for (int k = 0; k < depth; k += transposed ? 1 : per_piece) {
        const u32 along = (transposed ? first + row : k) * format.bytes, line = transposed ? k : first + row;
        const u32 address = start + line / 8 * stride + line % 8 * width +
                            (transposed ? along / width * leading + along % width : along);
        const u8* piece = read_async(current->rank << RANK_SHIFT | swizzled(address, width), "wgmma");
        for (u32 e = 0; e < per_piece; ++e) (transposed ? tile[k][row + e] : tile[k + e][row]) = format.get(piece, e);
      }
  }

  // This warp's 16 of the instruction's 64 rows.
  void complete(const Wgmma& issued) {
    const Instruction& op = *parsed;
    static float a[32][256], b[32][256], sums[16][256];
    if (!issued.a_registers[0])
      read_tile(issued.a, issued.transpose_a, op.a, current->thread / 32 % 4 * 16, 16, op.k, a);
    for (int lane = 0; issued.a_registers[0] && lane < 32; ++lane)
      for (int i = 0; i < op.k / 2; ++i) {
        const Place at = place_in_a(lane, i, 16, 4 / op.a.bytes);
        a[at.column][at.row] = op.a.get(issued.a_registers[lane], i);
      }
    read_tile(issued.b, issued.transpose_b, op.b, 0, op.n, op.k, b);
    for (int row = 0; row < 16; ++row) {
      std::fill_n(sums[row], op.n, 0.f);
      for (int k = 0; k < op.k; ++k)
        for (int column = 0; column < op.n; ++column) sums[row][column] += a[k][row] * b[k][column];
    }
    for (int lane = 0; lane < 32; ++lane)
      for (int i = 0; i < op.n / 2; ++i) {
        const Place at = place_in_d(lane, i);
        op.d.set(issued.d[lane], i, (issued.accumulate ? op.d.get(issued.d[lane], i) : 0) + sums[at.row][at.column]);
      }
  }

 public:
  TensorCores(Launch& launch, u32 cluster) : Copies(launch, cluster), in_flight(warps.size()) {}

  // Lane 8j + r names row r of matrix j. Lane l holds elements 2(l % 4) and the next of row l / 4.
  void move_matrices(u32 row, int count, bool transpose, bool storing, u32* registers) override {
    require_arch(storing ? 90 : 75, storing ? "stmatrix" : "ldmatrix");
    const bool named = int(current->thread % 32) < 8 * count;
    struct {
      u8 *row, *registers;
    } mine = {named ? static_cast<u8*>(shared(row, 16, 16, storing)) : nullptr, reinterpret_cast<u8*>(registers)};
    collectively(storing ? "stmatrix in warp" : "ldmatrix in warp", mine, [&](auto lanes) {
      for (int matrix = 0; matrix < count; ++matrix)
        for (int element = 0; element < 64; ++element) {
          const int r = element / 8, c = element % 8;
          u8* in_memory = lanes(8 * matrix + (transpose ? c : r)).row + 2 * (transpose ? r : c);
          u8* in_register = lanes(element / 2).registers + 4 * matrix + element % 2 * 2;
          memcpy(storing ? in_memory : in_register, storing ? in_register : in_memory, 2);
        }
    });
  }

  void mma(const char* name, void* d, const void* a, const void* b) override {
    const Instruction& op = instruction(name);
    require_arch(op.mma_since(), name);
    struct {
      void* d;
      const void *a, *b;
    } mine = {d, a, b};
    collectively("mma in warp", mine,
                 [&](auto lanes) { op.mma_since() == 70 ? volta_mma(op, lanes) : warp_mma(op, lanes); });
  }

  // It runs either at once or as late as it may, so that reading too early and releasing too early both show.
  void wgmma(const char* name, const char* operands, void* d, const void* a_registers, u64 a, u64 b,
             bool accumulate) override {
    const Instruction& op = instruction(name);
    if (launch.arch != 90 || op.m != 64 || op.n % 8 || op.n > 256 || op.k * op.a.bytes != 32)
      fail("sm_%llu has no %s", launch.arch, name);
    if (a_registers) current->unfinished_read = 0;  // It starts only once the loads that fill them have ended.
    std::pair<void*, const void*> mine = {d, a_registers};
    collectively("wgmma in warp", mine, [&](auto lanes) {
      InFlight& own = in_flight[index() / 32];
      const char* end = operands + strlen(operands);  // 16-bit types end in ", transpose A, transpose B".
      const bool transposes = op.a.bytes == 2;
      Wgmma issued = {{}, {}, a, b, accumulate, transposes && end[-4] == '1', transposes && end[-1] == '1', own.groups};
      for (int lane = 0; lane < 32; ++lane) std::tie(issued.d[lane], issued.a_registers[lane]) = lanes(lane);
      if (own.queue.empty() && random() % 2) complete(issued);
      else own.queue.push_back(issued);
    });
  }
  void wgmma_commit() override {
    int nothing;
    collectively("wgmma.commit_group in warp", nothing, [&](auto) { ++in_flight[index() / 32].groups; });
  }
  void wgmma_wait(u32 allowed) override {
    collectively("wgmma.wait_group in warp", allowed, [&](auto) {
      InFlight& own = in_flight[index() / 32];
      for (; !own.queue.empty() && own.queue[0].group + allowed < own.groups; own.queue.pop_front())
        complete(own.queue[0]);
    });
  }

  float from_f16(u16 bits) override { return Format::F16_VALUES[bits]; }
  u16 to_half(float value, int mantissa) override { return round_to_half(value, mantissa); }
};

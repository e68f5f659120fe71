// Number formats and instruction names, from their definitions. Nothing here shares code with the kernels.

template <class T> T read_as(const void* place, int index = 0) {
  T value;
  memcpy(&value, static_cast<const u8*>(place) + index * sizeof(T), sizeof(T));
  return value;
}

// With `ieee`, the top exponent means infinity or NaN. Otherwise only the top code is NaN.
inline std::vector<float> decoding_table(int exponent_bits, int mantissa_bits, bool ieee) {
  std::vector<float> table(2 << exponent_bits << mantissa_bits);
  const u32 top = (1 << exponent_bits) - 1, one = 1 << mantissa_bits;
  for (u32 code = 0; code < table.size(); ++code) {
    const u32 exponent = code >> mantissa_bits & top, mantissa = code % one;
    float value =
        ldexpf(exponent ? one + mantissa : mantissa, int(std::max(exponent, 1u)) - int(top / 2) - mantissa_bits);
    if (exponent == top && (ieee || mantissa == one - 1)) value = mantissa ? NAN : INFINITY;
    table[code] = code >= table.size() / 2 ? -value : value;
  }
  return table;
}

inline u16 round_to_half(double value, int mantissa_bits) {
  const int bias = (1 << (14 - mantissa_bits)) - 1, infinity = 0x7fff >> mantissa_bits << mantissa_bits;
  const u16 sign = signbit(value) ? 0x8000 : 0;
  if (!isfinite(value)) return isnan(value) ? 0x7fff : sign | infinity;
  const int exponent = value == 0 ? 1 - bias : std::max(ilogb(value), 1 - bias);
  const int steps = int(nearbyint(ldexp(fabs(value), mantissa_bits - exponent)));
  return sign | std::min(((exponent + bias - 1) << mantissa_bits) + steps, infinity);
}

struct Format {
  enum { F16, BF16, TF32, F32, F64, S8, S32, E4M3, E5M2 } kind;
  int bytes;

  static Format named(const std::string& name) {
    static const std::map<std::string, Format> ALL = {
        {"f16", {F16, 2}}, {"bf16", {BF16, 2}}, {"tf32", {TF32, 4}}, {"f32", {F32, 4}},   {"f64", {F64, 8}},
        {"s8", {S8, 1}},   {"s32", {S32, 4}},   {"e4m3", {E4M3, 1}}, {"e5m2", {E5M2, 1}},
    };
    return ALL.count(name) ? ALL.at(name) : Format{F32, 0};
  }

  static inline const std::vector<float> F16_VALUES = decoding_table(5, 10, true),
                                         BF16_VALUES = decoding_table(8, 7, true),
                                         E4M3_VALUES = decoding_table(4, 3, false),
                                         E5M2_VALUES = decoding_table(5, 2, true);

  double get(const void* values, int i) const {
    switch (kind) {
      case F16:
        return F16_VALUES[read_as<u16>(values, i)];
      case BF16:
        return BF16_VALUES[read_as<u16>(values, i)];
      case E4M3:
        return E4M3_VALUES[read_as<u8>(values, i)];
      case E5M2:
        return E5M2_VALUES[read_as<u8>(values, i)];
      case S8:
        return read_as<int8_t>(values, i);
      case S32:
        return read_as<int>(values, i);
      case F32:
        return read_as<float>(values, i);
      case F64:
        return read_as<double>(values, i);
      default: {
        const u32 cut = read_as<u32>(values, i) >> 13 << 13;
        return read_as<float>(&cut);
      }
    }
  }

  // For accumulators.
  void set(void* values, int i, double value) const {
    auto write = [&](auto typed) { memcpy(static_cast<u8*>(values) + i * sizeof typed, &typed, sizeof typed); };
    if (kind == F16) write(round_to_half(value, 10));
    else if (kind == S32) write(u32(i64(value)));
    else if (kind == F32) write(float(value));
    else write(value);
  }
};

// From a name such as "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32": the shape, then the types of D, A and B.
struct Instruction {
  int m = 0, n = 0, k = 0;
  Format d, a, b;

  explicit Instruction(const char* name) {
    std::vector<Format> formats;
    for (const char* word = name; *word; word += *word == '.') {
      const std::string part(word, strcspn(word, "."));
      sscanf(part.c_str(), "m%dn%dk%d", &m, &n, &k);
      if (Format::named(part).bytes) formats.push_back(Format::named(part));
      word += part.size();
    }
    formats.resize(4);
    d = formats[0], a = formats[1], b = formats[2];
  }

  // The oldest architecture that has this mma.sync, or one that does not exist.
  u32 mma_since() const {
    const int shape = m * 10000 + n * 100 + k;
    switch (a.kind) {
      case Format::F16:
        return shape == 80804 ? 70 : shape == 160808 ? 75 : shape == 160816 ? 80 : ~0u;
      case Format::BF16:
        return shape == 160808 || shape == 160816 ? 80 : ~0u;
      case Format::TF32:
        return shape == 160804 || shape == 160808 ? 80 : ~0u;
      case Format::S8:
        return shape == 80816 ? 75 : shape == 160816 || shape == 160832 ? 80 : ~0u;
      case Format::F64:
        return shape == 80804 ? 80 : shape == 160804 || shape == 160808 || shape == 160816 ? 90 : ~0u;
      default:
        return ~0u;
    }
  }
};

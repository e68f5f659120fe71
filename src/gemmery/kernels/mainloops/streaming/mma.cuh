// The streaming mainloop's multiplication by mma.sync.
//
// A product does not depend on how its rows, columns and K are numbered, as long as A and B agree on K. So a lane gives
// the instruction whatever it has loaded, and gets the columns that two neighbouring rows of lanes have loaded of B.

#include <A>
#include <B>
#include <Operands>

#include "mainloops/streaming/patch.cuh"

constexpr int PER_WORD = max_of<int>(1, 4 / sizeof(A::Source));

template <class Operand> DEVICE Pipeline::Word word_of(const Patch<Operand>& patch, int i, int j) {
  if constexpr (SAME<Pipeline::Word, double>) {
    return patch.run(i, j)[patch.within(i, j)];
  } else if constexpr (Operand::SOURCE_K_MAJOR && Operand::VECTOR >= PER_WORD) {
    return bit_cast<Vector<Pipeline::Word, Operand::VECTOR / PER_WORD>>(patch.run(i, j))[patch.within(i, j) / PER_WORD];
  } else {
    Vector<typename Operand::Source, PER_WORD> elements;
#pragma unroll
    for (int e = 0; e < PER_WORD; ++e) elements[e] = patch.run(i, j + e)[patch.within(i, j + e)];
    return bit_cast<Pipeline::Word>(elements);
  }
}

template <class Sum> struct SumsOf {
  static constexpr int ROWS = A::COUNT, COLUMNS = 2 * B::COUNT, HALVES = Pipeline::INSTRUCTION_M / 8;
  Vector<Sum, 2 * HALVES> tiles[ROWS / HALVES][B::COUNT];

  DEVICE Sum& at(int r, int c) {
    return tiles[r / HALVES][c / (2 * B::RUN) * B::RUN + c % B::RUN][r % HALVES * 2 + c / B::RUN % 2];
  }

  DEVICE void add_product(const Patch<A>& a, const Patch<B>& b) {
    constexpr int WORDS = Pipeline::INSTRUCTION_K / 4 / PER_WORD;
#pragma unroll
    for (int j = 0; j < Pipeline::DEPTH; j += WORDS * PER_WORD)
#pragma unroll
      for (int i = 0; i < ROWS / HALVES * B::COUNT; ++i) {
        const int m = i / B::COUNT, n = i % B::COUNT;
        Vector<Pipeline::Word, HALVES * WORDS> of_a;
        Vector<Pipeline::Word, WORDS> of_b;
#pragma unroll
        for (int w = 0; w < HALVES * WORDS; ++w)
          of_a[w] = word_of(a, m * HALVES + w % HALVES, j + w / HALVES * PER_WORD);
#pragma unroll
        for (int w = 0; w < WORDS; ++w) of_b[w] = word_of(b, n, j + w * PER_WORD);
        ptx::mma(tiles[m][n], of_a, of_b);
      }
  }
};

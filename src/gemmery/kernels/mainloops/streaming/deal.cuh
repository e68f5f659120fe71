// Deals a warp's sums out again through shared memory, so that neighbouring lanes get neighbouring results.
//
// Rows that start anywhere allow only narrow stores. From the lanes that summed them, each would touch many sectors.

#include <Store>

#include "mainloops/streaming/patch.cuh"

// One product's tile, as the store's lanes see it.
struct Dealt {
  using Sum = Operands::Accumulator;
  static constexpr int DOWN = WARP / Store::ROW_LANES, RUN = Store::THREAD_RUN;
  static constexpr int ROWS = Tile::M / DOWN, COLUMNS = Store::THREAD_COLUMNS;
  u32 tile;

  static constexpr int row(int r) { return r * DOWN; }
  static DEVICE u32 top() { return lane() / Store::ROW_LANES; }
  DEVICE u32 place(u32 row, u32 column) const { return tile + (row * Pipeline::DEALT_PITCH + column) * sizeof(Sum); }
  DEVICE Sum at(int r, int c) const {
    const u32 own = place(top(), lane() % Store::ROW_LANES * RUN) - tile;
    return ptx::load_shared<Sum>(own + place(row(r), c / RUN * RUN * Store::ROW_LANES + c % RUN));
  }

  // The lane's sums lie as `Rows` says, from row `first` on.
  template <class Rows, class Sums> DEVICE void take(int product, u32 first, Sums& sums) {
    constexpr int LANES = Pipeline::SUM_LANES, OWN_RUN = Pipeline::SUM_RUN;
    constexpr int VECTOR = min_of<int>(OWN_RUN, 16 / sizeof(Sum));
    tile = ptx::shared_base() +
           (ptx::thread() / WARP * Operands::BS + product) * Tile::M * Pipeline::DEALT_PITCH * sizeof(Sum);
    const u32 own = place(first, lane() % LANES * OWN_RUN) - tile;
#pragma unroll
    for (int i = 0; i < Sums::ROWS * Sums::COLUMNS; i += VECTOR) {
      const int r = i / Sums::COLUMNS, c = i % Sums::COLUMNS;
      Vector<Sum, VECTOR> run;
#pragma unroll
      for (int e = 0; e < VECTOR; ++e) run[e] = sums.at(r, c + e);
      ptx::store_shared(own + place(Rows::row(r), c / OWN_RUN * OWN_RUN * LANES + c % OWN_RUN), run);
    }
  }
};

template <class Rows, class Sums> DEVICE void deal(Dealt (&dealt)[Operands::BS], u32 first, Sums (&sums)[Operands::BS]) {
  ptx::sync_warp();
#pragma unroll
  for (int p = 0; p < Operands::BS; ++p) dealt[p].take<Rows>(p, first, sums[p]);
  ptx::sync_warp();
}

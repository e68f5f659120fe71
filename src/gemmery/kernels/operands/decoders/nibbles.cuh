// The decoder of 4-bit weights in a stage of shared memory. `B` is their codes, with a line for each band.
//
// A decoder serves one band for one slice of a step, and is asked for its fragments in order. `Side` copies the stage's
// side arrays, with SIDE_COPIERS threads.

#include <B>
#include <Operands>

#include "operands/copy.cuh"
#include "operands/decoders/words.cuh"

constexpr int RECORDS = Tile::K / Decoding::GRAIN, BAND_SIDE_BYTES = RECORDS * Decoding::RECORD_BYTES;

struct Decoder {
  static constexpr float UNSCALE = Group::UNSCALE;
  static constexpr int COUNT = Decoding::FRAGMENTS, GROUPS = ceil_div(16 * COUNT, Decoding::GRAIN);
  Vector<u32, 4> words;
  Group groups[GROUPS];

  // Whether this thread has its two rows the other way round.
  static DEVICE bool swaps_rows() { return false; }

  // Of a thread's share of its warp's first band and its slice, in a stage and in the side arrays.
  struct Place {
    u32 codes, records, row;

    DEVICE Place(u32 band, u32 slice)
        : codes(kept(B::OFFSET + tile_offset<B>(band, slice * Decoding::SLICE) + 16 * lane())),
          records(kept(band * BAND_SIDE_BYTES + slice * (Decoding::SLICE / Decoding::GRAIN) * Decoding::RECORD_BYTES)),
          row(kept(lane() / 4 * 2)) {}
  };

  // `band` counts from the place's.
  DEVICE void decode(u32 stage, u32 side, const Place& place, int band, int k, Fragment (&fragments)[COUNT]) {
    side += place.records + band * BAND_SIDE_BYTES;
    if (k % 64 == 0) words = load<Vector<u32, 4>>(stage + place.codes + tile_offset<B>(band, k));
#pragma unroll
    for (int i = 0; k % Decoding::GRAIN == 0 && i < GROUPS; ++i)
      groups[i] = {side + (k / Decoding::GRAIN + i) * Decoding::RECORD_BYTES, place.row};
    decode_words(&words[k % 64 / 16], groups, fragments);
  }

  // What a step's sums must still be multiplied by, if they are promoted.
  static DEVICE Floats scales(u32, const Place&, int) { return {1, 1}; }
};

// Each band has a few threads of its own. Records past the edge are zeros.
struct Side {
  static constexpr int BANDS = Operands::BS * B::EXTENT, LANES = Decoding::SIDE_COPIERS / BANDS;
  static constexpr int PIECE = Decoding::RECORD_BYTES % 16 ? 8 : 16, PIECES = Decoding::RECORD_BYTES / PIECE;
  const Records& records;
  const u32 band = ptx::thread() % Decoding::SIDE_COPIERS / LANES, own = ptx::thread() % Decoding::SIDE_COPIERS % LANES;
  u64 address;
  int k_end;

  DEVICE Side(const Params& params, const Work& work) : records(params.records) {
    const int within = work.n / 16 + band % B::EXTENT;
    const Matrix& codes = work.problem->b[min_of<u32>(band / B::EXTENT, Operands::BS - 1)];
    address = address_of(codes, work.batch, within, 0) + records.offset;
    k_end = 16 * within < work.problem->n ? work.k_end : 0;
  }

  DEVICE void copy(u32 side, int k) const {
#pragma unroll
    for (u32 first = 0; first < RECORDS * PIECES; first += LANES) {
      const u32 piece = first + own;
      const int column = k + piece / PIECES * Decoding::GRAIN;
      if (band < BANDS && piece < RECORDS * PIECES)
        ptx::copy_async<PIECE>(side + band * BAND_SIDE_BYTES + piece * PIECE,
                               address + record_offset(records, column) + piece % PIECES * PIECE, column < k_end);
    }
  }

  DEVICE void prefetch(int k, int end) const {
    if (band >= BANDS || k >= k_end) return;
    const u32 last = record_offset(records, min_of(end, k_end) - 1);
#pragma unroll 1
    for (u32 at = record_offset(records, k) + 128 * own; at <= last; at += 128 * LANES)
      ptx::prefetch_early(address + at);
  }
};

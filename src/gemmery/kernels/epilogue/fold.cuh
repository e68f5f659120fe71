// The reductions of gm.reduce, as folds: a State sums up some values, and two states merge into one.
//
// NaN wins over any number. Of equal values, and of NaNs, the lowest index wins, so only sums depend on their order.

#include "work.cuh"

enum class Kind { SUM, MAX, MIN, LOGSUMEXP, ARGMAX, ARGMIN, NONE };

constexpr int NO_INDEX = 0x7fffffff;  // Nothing has beaten the identity.

template <Kind KIND, class T> struct Fold {
  static constexpr bool LEAST = KIND == Kind::MIN || KIND == Kind::ARGMIN;
  static constexpr bool INDEXED = KIND == Kind::ARGMAX || KIND == Kind::ARGMIN;
  // The value, and then its index, or for logsumexp the sum of exp(x - shift(value)).
  using State = Vector<T, 1 + (INDEXED || KIND == Kind::LOGSUMEXP)>;

  static DEVICE T infinity() { return bit_cast<float>(0x7f800000u); }
  static DEVICE T identity() { return KIND == Kind::SUM ? 0 : LEAST ? infinity() : -infinity(); }
  static DEVICE int index(const State& state) { return bit_cast<Bits<T>>(state[1])[0]; }
  static DEVICE T from_index(int index) { return bit_cast<T>(Bits<T>{u32(index)}); }

  static DEVICE State empty() {
    State state = {identity()};
    if constexpr (INDEXED) state[1] = from_index(NO_INDEX);
    return state;
  }

  static DEVICE bool beats(T x, T best) { return !(LEAST ? x >= best : x <= best) && best == best; }
  static DEVICE T shift(T maximum) { return fabs(maximum) < infinity() ? maximum : 0; }

  // `place(i)` is the index of the ith value. Indices must rise, from call to call too.
  template <int N, class Place> static DEVICE void take(State& state, const Vector<T, N>& values, Place place) {
    if constexpr (KIND == Kind::LOGSUMEXP) {
      T maximum = state[0];
#pragma unroll
      for (int i = 0; i < N; ++i) maximum = fmax(maximum, values[i]);
      state = {maximum, state[1] * quick_exp(state[0] - shift(maximum))};
#pragma unroll
      for (int i = 0; i < N; ++i) state[1] += quick_exp(values[i] - shift(maximum));
    } else {
#pragma unroll
      for (int i = 0; i < N; ++i) {
        if constexpr (KIND == Kind::SUM) {
          state[0] += values[i];
        } else {
          const bool wins = beats(values[i], state[0]);
          if constexpr (INDEXED) state[1] = wins ? from_index(place(i)) : state[1];
          state[0] = wins ? values[i] : state[0];
        }
      }
    }
  }

  // For indices that were counted from `origin`.
  static DEVICE State moved(State state, int origin) {
    if constexpr (INDEXED) state[1] = index(state) == NO_INDEX ? state[1] : from_index(index(state) + origin);
    return state;
  }

  static DEVICE State merge(const State& x, const State& y) {
    if constexpr (KIND == Kind::SUM) {
      return {x[0] + y[0]};
    } else if constexpr (KIND == Kind::LOGSUMEXP) {
      const T maximum = fmax(x[0], y[0]);
      return {maximum, x[1] * quick_exp(x[0] - shift(maximum)) + y[1] * quick_exp(y[0] - shift(maximum))};
    } else {
      bool wins = beats(y[0], x[0]);
      if constexpr (INDEXED) wins |= !beats(x[0], y[0]) && index(y) < index(x);
      State merged;
#pragma unroll
      for (int i = 0; i < 1 + INDEXED; ++i) merged[i] = wins ? y[i] : x[i];
      return merged;
    }
  }

  // Over the lanes whose numbers differ only in the bits from FIRST up to END. The whole warp calls it.
  template <u32 FIRST, u32 END> static DEVICE State across_lanes(State state) {
#pragma unroll
    for (u32 distance = FIRST; distance < END; distance *= 2) state = merge(state, from_lane(state, lane() ^ distance));
    return state;
  }

  // Indices are counted from `origin`. Of no values at all, the index is -1.
  template <class To> static DEVICE To result(const State& state, int origin, bool any) {
    if constexpr (INDEXED) return index(state) != NO_INDEX ? index(state) - origin : any ? 0 : -1;
    else if constexpr (KIND == Kind::LOGSUMEXP) return convert<To>(log(state[1]) + shift(state[0]));
    else return convert<To>(state[0]);
  }
};

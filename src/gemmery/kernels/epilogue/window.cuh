// One tile's window on the outputs and on the epilogue's arrays. Every store goes through it, so
// the epilogue is applied, and the edges are masked, in one place.
//
// `Array<I>` is generated for each of the outputs, then for each argument. Its VECTOR adjacent
// elements can move as one, and are all inside the matrix or all outside.

#include <Epilogue>
#include <Operands>

#include "work.cuh"

// N adjacent elements of each argument from the Ith array on, each in the type in which the epilogue takes it.
template <int N, int I = Epilogue::OUTPUTS> struct ArgumentRuns : ArgumentRuns<N, I + 1> {
  Vector<typename Array<I>::Value, N> run;
};
template <int N> struct ArgumentRuns<N, Epilogue::ARRAYS> {};

struct Window {
  const Params& params;
  int rows, columns;  // How much of the tile is inside.
  int top, left;      // Its origin in the matrix.
  Fill fill;
  struct {
    u64 address;
    i64 row_stride, column_stride;
    int columns;
  } arrays[Epilogue::ARRAYS];

  // Where runs may be longer than the tile is wide, it must be given that `width`.
  DEVICE Window(const Params& params, const Work& work, int width = 0)
      : params(params),
        rows(work.m_end - work.m),
        columns(width ? min_of(width, work.problem->n - work.n) : work.problem->n - work.n),
        top(work.m),
        left(work.n),
        fill(work.fill) {
    static_for<Epilogue::ARRAYS>([&](auto i) {
      constexpr int I = decltype(i)::VALUE;
      const Matrix& matrix = work.problem->arrays[I];
      arrays[I].address = address_of(matrix, work.batch, work.m, work.n);
      arrays[I].row_stride = Array<I>::ROWS_DIFFER ? matrix.row_stride : 0;
      arrays[I].column_stride = Array<I>::CONTIGUOUS ? sizeof(typename Array<I>::Type) : matrix.column_stride;
      // An argument that must not be read, as C when beta is 0, has no address and counts as zeros.
      arrays[I].columns = I < Epilogue::OUTPUTS || matrix.address ? columns : 0;
    });
  }

  // With its origin at a thread's first element, a window is reached by constants, which cost no arithmetic.
  DEVICE Window from(int row, int column) const {
    Window moved = *this;
    moved.rows -= row;
    moved.columns -= column;
    moved.top += row;
    moved.left += column;
    static_for<Epilogue::ARRAYS>([&](auto i) {
      constexpr int I = decltype(i)::VALUE;
      moved.arrays[I].address = address<I>(row, column);
      if (Array<I>::COLUMNS_DIFFER) moved.arrays[I].columns -= column;
    });
    return moved;
  }

  template <int I> DEVICE bool holds(int row, int column) const {
    return (!Array<I>::ROWS_DIFFER || row < rows) && column < arrays[I].columns;
  }
  template <int I> DEVICE u64 address(int row, int column) const {
    return arrays[I].address + row * arrays[I].row_stride +
           (Array<I>::COLUMNS_DIFFER ? column * arrays[I].column_stride : 0);
  }

  // Nothing waits for such a run before `values` is called.
  template <int I, int N> struct Requested {
    static constexpr int VECTOR = min_of(N, Array<I>::VECTOR);
    using Piece = Bits<Vector<typename Array<I>::Type, VECTOR>>;
    Vector<Piece, N / VECTOR> pieces;

    DEVICE Vector<typename Array<I>::Value, N> values() const {
      return convert_all<typename Array<I>::Value>(bit_cast<Vector<typename Array<I>::Type, N>>(pieces));
    }
  };

  template <int I, int N> DEVICE Requested<I, N> request(int row, int column) const {
    using Run = Requested<I, N>;
    Run run = {};
#pragma unroll
    for (int i = 0; i < N; i += Run::VECTOR) {
      const int at = Array<I>::COLUMNS_DIFFER ? column + i : 0;
      if (holds<I>(row, at)) run.pieces[i / Run::VECTOR] = ptx::load_global<typename Run::Piece>(address<I>(row, at));
    }
    return run;
  }

  template <int I, int N>
  DEVICE void store(int row, int column, const Vector<typename Array<I>::Type, N>& values) const {
    constexpr int VECTOR = min_of(N, Array<I>::VECTOR);
    const auto pieces = bit_cast<Vector<Vector<typename Array<I>::Type, VECTOR>, N / VECTOR>>(values);
#pragma unroll
    for (int i = 0; i < N; i += VECTOR)
      if (holds<I>(row, column + i)) ptx::store_global(address<I>(row, column + i), pieces[i / VECTOR]);
  }

  // N adjacent elements of each accumulator, or of each output.
  template <int N> using AccumulatorRuns = Vector<Vector<Operands::Accumulator, N>, Operands::BS>;
  template <int N> using ResultRuns = Vector<Vector<Epilogue::Result, N>, Epilogue::OUTPUTS>;

  // Loads the arguments of a run. `above` may be those of a run in the same columns, which are then not loaded again.
  template <int N> DEVICE void load_arguments(ArgumentRuns<N>& arguments, int row, int column,
                                              const ArgumentRuns<N>* above = nullptr) const {
    static_for<Epilogue::ARRAYS, Epilogue::OUTPUTS>([&](auto i) {
      constexpr int I = decltype(i)::VALUE;
      auto& run = static_cast<ArgumentRuns<N, I>&>(arguments).run;
      if (above && !Array<I>::ROWS_DIFFER) run = static_cast<const ArgumentRuns<N, I>*>(above)->run;
      else run = request<I, N>(row, column).values();
    });
  }

  // What stands in for the results of output O, unless `fill` is NONE.
  template <int O> DEVICE Epilogue::Result filling() const {
    return fill == Fill::ZERO ? 0 : invalid<typename Array<O>::Type>();
  }
  template <int N> DEVICE ResultRuns<N> filled() const {
    ResultRuns<N> results;
    static_for<Epilogue::OUTPUTS>([&](auto o) {
#pragma unroll
      for (int i = 0; i < N; ++i) results[o.VALUE][i] = filling<decltype(o)::VALUE>();
    });
    return results;
  }

  // A caller that has dealt with `fill` may turn its selects off.
  template <int N, bool FILLS = true>
  DEVICE ResultRuns<N> apply(const AccumulatorRuns<N>& accumulators, const ArgumentRuns<N>& arguments) const {
    ResultRuns<N> results;
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const Vector<Epilogue::Result, Epilogue::OUTPUTS> result = epilogue(params.numbers, [&](auto input) {
        constexpr int I = decltype(input)::VALUE;
        if constexpr (I < Operands::BS) return convert<Epilogue::Input>(accumulators[I][i]);
        else return static_cast<const ArgumentRuns<N, I - Operands::BS + Epilogue::OUTPUTS>&>(arguments).run[i];
      });
      static_for<Epilogue::OUTPUTS>([&](auto o) {
        constexpr int O = decltype(o)::VALUE;
        results[O][i] = !FILLS || fill == Fill::NONE ? result[O] : filling<O>();
      });
    }
    return results;
  }

  template <int N, class Sink>
  DEVICE void apply_and_store(Sink& sink, int row, int column, const AccumulatorRuns<N>& accumulators) const {
    ArgumentRuns<N> arguments;
    load_arguments(arguments, row, column);
    offer<N>(sink, row, column, accumulators, arguments);
  }

  template <int N, class Sink> DEVICE void offer(Sink& sink, int row, int column,
                                                 const AccumulatorRuns<N>& accumulators,
                                                 const ArgumentRuns<N>& arguments) const {
    const ResultRuns<N> results = apply<N>(accumulators, arguments);
    static_for<Epilogue::OUTPUTS>([&](auto o) {
      constexpr int O = decltype(o)::VALUE;
      sink.template take_run<O>(*this, row, column, convert_all<typename Array<O>::Type>(results[O]));
    });
  }
};

// Starts a tile's full-matrix arguments on their way to the L2 cache, ahead of the mainloop.
template <int HELPERS> DEVICE void prefetch_arguments(const Params& params, const Work& work, u32 helper) {
  static_for<Epilogue::ARRAYS, Epilogue::OUTPUTS>([&](auto i) {
    constexpr int I = decltype(i)::VALUE;
    if constexpr (Array<I>::CONTIGUOUS) {
      constexpr u32 LINE = 128 / sizeof(typename Array<I>::Type), ACROSS = ceil_div(Tile::N, LINE);
      const Window window(params, work);
      for (u32 line = helper % HELPERS; line < (Array<I>::ROWS_DIFFER ? Tile::M : 1) * ACROSS; line += HELPERS)
        if (window.holds<I>(line / ACROSS, line % ACROSS * LINE))
          ptx::prefetch(window.address<I>(line / ACROSS, line % ACROSS * LINE));
    }
  });
}

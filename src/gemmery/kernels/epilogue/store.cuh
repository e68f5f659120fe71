// The sink that stores each result in its own place.
//
// A sink is offered the finished results of output O, in the output's type, in one of two ways.

#include "epilogue/window.cuh"

struct Sink {
  // A thread holds N adjacent results of one row.
  template <int O, int N> static DEVICE void take_run(const Window& window, int row, int column,
                                                      const Vector<typename Array<O>::Type, N>& run) {
    window.store<O>(row, column, run);
  }

  // A warp holds ROWS by COLUMNS results in shared memory, at `address(r, c)`. Returning true has them all stored in
  // place.
  template <int O, int ROWS, int COLUMNS, class Address>
  static DEVICE bool take_piece(const Window& window, int row, int column, Address address) {
    return true;
  }
};

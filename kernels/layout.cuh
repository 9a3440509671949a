// Matrices that exist only as index arithmetic over an array: see backends/cuda/layout.py.
#include "common.cuh"

// An offset into an array, and the pixel that it stands for, which may lie in the padding.
struct Place {
  int offset, y, x;

  DEV Place operator+(const Place& other) const {
    return {offset + other.offset, y + other.y, x + other.x};
  }
};

// One of the numbers packed into an index, such as the row in (image, row, column). It runs to
// SIZE, and each step moves the place by (STRIDE, DY, DX).
template <int SIZE, int STRIDE, int DY, int DX>
struct Digit;

// An index made of digits, the slowest first. Every division is by a constant.
template <class... Digits>
struct Axis {
  static constexpr int SIZE = 1;
  static DEV Place at(u32) { return {0, 0, 0}; }
};

template <int N, int STRIDE, int DY, int DX, class... Faster>
struct Axis<Digit<N, STRIDE, DY, DX>, Faster...> {
  using Rest = Axis<Faster...>;
  static constexpr int SIZE = N * Rest::SIZE;

  static DEV Place at(u32 index) {
    const int digit = index / Rest::SIZE;
    return Place{digit * STRIDE, digit * DY, digit * DX} + Rest::at(index % Rest::SIZE);
  }
};

// A stack of matrices. An element is zero unless its pixel is inside HEIGHT x WIDTH; a bound of
// 0 needs no check.
template <class RowAxis, class ColumnAxis, class GroupAxis, int OFFSET, int Y, int X, int HEIGHT,
          int WIDTH>
struct View {
  using Rows = RowAxis;
  using Columns = ColumnAxis;

  static DEV Place start(u32 group) { return Place{OFFSET, Y, X} + GroupAxis::at(group); }
  static DEV bool holds(const Place& place) {
    return (HEIGHT == 0 || within(place.y, HEIGHT)) && (WIDTH == 0 || within(place.x, WIDTH));
  }
};

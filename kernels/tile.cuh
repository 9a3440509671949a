// One operand's tile of a product in shared memory, and the copies that fill it.
#include "layout.cuh"

// SPAN rows (of A) or columns (of B) by DEPTH. The tile keeps the direction that is contiguous in
// global memory, so a line runs along the depth if DEEP, and across it if not.
//
// Lines are cut into panels of at most 128 bytes, the width of the 32 banks. Within a panel the
// 16-byte chunks of each line are permuted, so that one chunk from each of 8 lines, which is what
// `ldmatrix` reads, covers every bank once:
//
//   line 0:  0 1 2 3 4 5 6 7
//   line 1:  1 0 3 2 5 4 7 6      chunk ^ line
//   line 2:  2 3 0 1 6 7 4 5
template <class T, int SPAN, int DEPTH, bool IS_DEEP>
struct Tile {
  using Element = T;
  static constexpr bool DEEP = IS_DEEP;
  static constexpr int SIZE = sizeof(T), BYTES = SPAN * DEPTH * SIZE;
  static constexpr int LINES = DEEP ? SPAN : DEPTH, LENGTH = DEEP ? DEPTH : SPAN;
  static constexpr int PANEL = smaller(lowest_bit(LENGTH), 128 / SIZE);  // elements of a line
  // Floats that lie across the depth are read two chunks from each of 4 lines.
  static constexpr int CHUNK = !DEEP && SIZE == 4 ? 32 : 16;

  // In bytes.
  static DEV u32 offset(u32 line, u32 position) {
    constexpr u32 WIDTH = PANEL * SIZE;
    const u32 twist = line % 8 * WIDTH / 128 * CHUNK % WIDTH;
    return (position / PANEL * LINES + line) * WIDTH + (position % PANEL * SIZE ^ twist);
  }

  static DEV const T* find(const char* tile, u32 across, u32 depth) {
    return reinterpret_cast<const T*>(tile + (DEEP ? offset(across, depth) : offset(depth, across)));
  }
};

// Copies an operand's tiles, one step of the depth after another.
//
// `Operand::View` has the depth as its columns. A thread moves runs of `Operand::RUN` elements, 16
// bytes where the shapes allow. With `Operand::ASYNC` they go straight to shared memory. Otherwise
// (sm_75, odd 16-bit shapes, or floats to be rounded) `begin` loads them into registers and `end`
// stores them, with a step's arithmetic between the two to hide the wait.
template <class Operand, class Tile, class Source>
class TileCopy {
  using View = typename Operand::View;
  using Target = typename Tile::Element;
  static constexpr int RUN = Operand::RUN;
  static constexpr int PER_LINE = Tile::PANEL / RUN, AT_ONCE = THREADS / PER_LINE;
  static constexpr int PASSES = ceil_div(Tile::LINES, AT_ONCE), PANELS = Tile::LENGTH / Tile::PANEL;
  // A thread's runs form a grid, so it works out ACROSS places once and DOWN places each step.
  static constexpr int ACROSS = Tile::DEEP ? PASSES : PANELS, DOWN = Tile::DEEP ? PANELS : PASSES;

  const Source* source;
  Place starts[ACROSS];
  Stored<Source, RUN> held[Operand::ASYNC ? 1 : ACROSS * DOWN];

  static DEV u32 line(int pass) { return threadIdx.x / PER_LINE + pass * AT_ONCE; }
  static DEV u32 position(int panel) { return threadIdx.x % PER_LINE * RUN + panel * Tile::PANEL; }
  static DEV bool has_work(int a, int d) {
    return Tile::LINES % AT_ONCE == 0 || line(Tile::DEEP ? a : d) < Tile::LINES;
  }
  static DEV char* slot(char* tile, int a, int d) {
    return tile + Tile::offset(line(Tile::DEEP ? a : d), position(Tile::DEEP ? d : a));
  }

 public:
  DEV TileCopy(const Source* source, u32 group, u32 first) : source(source) {
    // Rows past the edge repeat the last one: their results are never stored.
    constexpr u32 LAST = View::Rows::SIZE - (Tile::DEEP ? 1 : RUN);
    UNROLL for (int a = 0; a < ACROSS; ++a) {
      const u32 row = first + (Tile::DEEP ? line(a) : position(a));
      starts[a] = View::start(group) + View::Rows::at(smaller(row, LAST));
    }
  }

  DEV void begin(char* tile, u32 first_depth) {
    constexpr int STEP = Tile::DEEP ? Tile::LENGTH : Tile::LINES;
    UNROLL for (int d = 0; d < DOWN; ++d) {
      const u32 depth = first_depth + (Tile::DEEP ? position(d) : line(d));
      const bool is_inside = View::Columns::SIZE % STEP == 0 || depth < View::Columns::SIZE;
      const Place down = View::Columns::at(depth);
      UNROLL for (int a = 0; a < ACROSS; ++a) {
        if (!has_work(a, d)) continue;
        const Place place = starts[a] + down;
        const bool is_real = is_inside && View::holds(place);
        const Source* from = source + place.offset;  // never read unless it is real
        if constexpr (Operand::ASYNC) {
          copy_async<RUN * Tile::SIZE>(slot(tile, a, d), from, is_real);
        } else {
          Stored<Source, RUN> run = {};
          if (is_real) run = *reinterpret_cast<const Stored<Source, RUN>*>(from);
          held[d * ACROSS + a] = run;
        }
      }
    }
  }

  DEV void end(char* tile) const {
    if constexpr (!Operand::ASYNC) {
      UNROLL for (int n = 0; n < ACROSS * DOWN; ++n) {
        if (!has_work(n % ACROSS, n / ACROSS)) continue;
        auto* to = reinterpret_cast<Stored<Target, RUN>*>(slot(tile, n % ACROSS, n / ACROSS));
        if constexpr (sizeof(Source) == sizeof(Target)) *to = held[n];
        else *to = Stored<Target, RUN>::of(held[n].get());
      }
    }
  }
};

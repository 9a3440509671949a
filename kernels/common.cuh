// What every kernel uses. No CUDA header is needed, so NVRTC alone can compile these files.
//
// A launch runs one or more jobs. A job is a struct that Python writes (backends/cuda/job.py):
// its shapes as constants, its arrays as x0, x1, ... and y0, y1, ..., and its pointwise arithmetic,
// for the V elements from flat index `i`, in two halves so that loads can be issued early:
//
//   Inputs fetch(i)            loads what the arithmetic reads
//   finish(i, inputs, value)   computes, from the kernel's own result `value`, and stores
//
// The kernels in this folder are templates over such a struct.

#define DEV __device__ __forceinline__
#define UNROLL _Pragma("unroll")

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;

#include "ptx.cuh"

constexpr int THREADS = 256;  // in every block, so that any jobs can share a launch
constexpr int WARP = 32;

template <class T> DEV constexpr T smaller(T a, T b) { return a < b ? a : b; }
template <class T> DEV constexpr T larger(T a, T b) { return a < b ? b : a; }
DEV constexpr int ceil_div(int a, int b) { return a / b + (a % b > 0); }
DEV constexpr int lowest_bit(int n) { return n & -n; }
DEV bool within(int index, int length) { return u32(index) < u32(length); }
DEV float infinity() { return __uint_as_float(0x7f800000u); }

template <bool FIRST, class A, class B> struct Choice { using Type = A; };
template <class A, class B> struct Choice<false, A, B> { using Type = B; };
template <bool FIRST, class A, class B> using Either = typename Choice<FIRST, A, B>::Type;

// Neighbouring elements, aligned so that they move in accesses of up to 16 bytes.
template <class T, int V>
struct alignas(smaller(16, lowest_bit(V * int(sizeof(T))))) Vec {
  T at[V];
  DEV T& operator[](int e) { return at[e]; }
  DEV const T& operator[](int e) const { return at[e]; }
};

// 16-bit floats exist only in memory: arithmetic sees them as float.
template <bool BRAIN>
struct Half {
  u16 bits;

  static DEV u32 pack(float low, float high) {
    if constexpr (BRAIN) return pack_bf16(low, high);
    else return pack_fp16(low, high);
  }
  static DEV float unpack(u32 pair, int which) {
    if constexpr (BRAIN) return __uint_as_float(which ? pair & 0xffff0000u : pair << 16);
    else return fp16_to_float(u16(pair >> 16 * which));
  }
};
using bf16 = Half<true>;
using fp16 = Half<false>;

// V elements as they lie in memory.
template <class T, int V>
struct Stored {
  using Values = Vec<T, V>;
  Values values;

  DEV Values get() const { return values; }
  static DEV Stored of(const Values& values) { return {values}; }
};

template <bool BRAIN, int V>
struct Stored<Half<BRAIN>, V> {
  using Values = Vec<float, V>;
  static constexpr int PER_WORD = V % 2 ? 1 : 2;
  Vec<Either<PER_WORD == 2, u32, u16>, V / PER_WORD> words;

  DEV Values get() const {
    Values values;
    UNROLL for (int e = 0; e < V; ++e) {
      values[e] = Half<BRAIN>::unpack(words[e / PER_WORD], e % PER_WORD);
    }
    return values;
  }
  static DEV Stored of(const Values& values) {
    Stored stored;
    UNROLL for (int e = 0; e < V; e += PER_WORD) {
      stored.words[e / PER_WORD] = Half<BRAIN>::pack(values[e], values[e + PER_WORD - 1]);
    }
    return stored;
  }
};

template <int V, class T>
DEV typename Stored<T, V>::Values load(const T* source) {
  const Stored<T, V> stored = *reinterpret_cast<const Stored<T, V>*>(source);
  return stored.get();
}

template <class T, class Value, int V>
DEV void store(T* target, const Vec<Value, V>& values) {
  *reinterpret_cast<Stored<T, V>*>(target) = Stored<T, V>::of(values);
}

template <int V, class T>
DEV Vec<T, V> filled(T value) {
  Vec<T, V> values;
  UNROLL for (int e = 0; e < V; ++e) values[e] = value;
  return values;
}

// Where flat index `i` lies in NHWC images.
template <int HEIGHT, int WIDTH, int CHANNELS>
struct Pixel {
  int image, y, x, channel;

  DEV explicit Pixel(u32 i)
      : image(i / (HEIGHT * WIDTH * CHANNELS)),
        y(i / (WIDTH * CHANNELS) % HEIGHT),
        x(i / CHANNELS % WIDTH),
        channel(i % CHANNELS) {}

  // The flat index of the same image and channel, at another pixel of images of another size.
  template <int OTHER_HEIGHT, int OTHER_WIDTH>
  DEV int in(int other_y, int other_x) const {
    return ((image * OTHER_HEIGHT + other_y) * OTHER_WIDTH + other_x) * CHANNELS + channel;
  }
};

// Max pooling's rule: the first maximum wins, or the last NaN.
DEV bool beats(float value, float best) { return value > best || value != value; }

// Lets g++ compile the unchanged CUDA source: CUDA's own names, and a stand-in for kernels/ptx.cuh.
// It includes no standard header, which keeps compiling quick.
#include "machine.h"

#define __global__
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __syncthreads() emulated_barrier(__COUNTER__)
#define __syncwarp() emulated_warp_barrier()
#define __uint_as_float(bits) __builtin_bit_cast(float, unsigned(bits))
#define __float_as_uint(value) __builtin_bit_cast(unsigned, float(value))

constexpr Dim3 blockDim{256};  // for users' own kernels

extern "C" {
float expf(float), logf(float), tanhf(float), sinf(float), cosf(float), powf(float, float);
float sqrtf(float), floorf(float), fabsf(float), fminf(float, float), fmaxf(float, float);
float fmaf(float, float, float);
}

template <class T>
T __shfl_xor_sync(unsigned mask, T value, int distance) {
  if (mask != ~0u) __builtin_trap();
  return __builtin_bit_cast(T, emulated_shuffle_xor(__builtin_bit_cast(unsigned, value), distance));
}

// ---- kernels/ptx.cuh. What a card lacks is declared but not defined, so using it fails to load.
#define DLCORE_PTX

inline char* shared_memory() { return emulated_shared_memory(); }
inline float fp16_to_float(unsigned short bits) { return emulated_fp16_to_float(bits); }

inline unsigned pack_fp16(float low, float high) {
  return emulated_float_to_fp16(low) | unsigned(emulated_float_to_fp16(high)) << 16;
}

template <bool TRANSPOSED>
void load_matrices(unsigned (&out)[4], const void* row) {
  emulated_load_matrices(out, row, TRANSPOSED);
}

inline void mma_fp16_half(float (&c)[4], unsigned a0, unsigned a1, unsigned b) {
  const unsigned a[] = {a0, a1};
  emulated_mma(Format::fp16, 1, c, a, &b);
}

#if __CUDA_ARCH__ >= 800
#define SINCE_SM_80(...) __VA_ARGS__
#else
#define SINCE_SM_80(...) ;
#endif

inline unsigned round_to_bf16(float value) {
  const unsigned bits = __float_as_uint(value);
  return value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

inline unsigned pack_bf16(float low, float high)
    SINCE_SM_80({ return round_to_bf16(low) | round_to_bf16(high) << 16; })

inline unsigned round_to_tf32(unsigned bits)
    SINCE_SM_80({ return (bits & 0x7f800000) == 0x7f800000 ? bits : bits + 0x1000; })

template <int BYTES>
void copy_async(void* target, const void* source, bool real) SINCE_SM_80({
  static_assert(BYTES == 4 || BYTES == 8 || BYTES == 16);
  emulated_copy_async(target, source, BYTES, real);
})

inline void commit_copies() SINCE_SM_80({ emulated_commit_copies(); })

template <int PENDING>
void wait_for_copies() SINCE_SM_80({ emulated_wait_for_copies(PENDING); })

#define DEFINE_MMA(format)                                                                  \
  inline void mma_##format(float(&c)[4], const unsigned(&a)[4], unsigned b0, unsigned b1) \
      SINCE_SM_80({                                                                         \
        const unsigned b[] = {b0, b1};                                                      \
        emulated_mma(Format::format, 2, c, a, b);                                           \
      })
DEFINE_MMA(tf32)
DEFINE_MMA(bf16)
DEFINE_MMA(fp16)

// ---- Calling a kernel as the CUDA driver does: through an untyped list of its arguments.

template <int... N> struct Sequence {};

template <class... Pointers, int... N>
void call_in_order(void (*kernel)(Pointers...), void** arguments, Sequence<N...>) {
  kernel(static_cast<Pointers>(arguments[N])...);
}

template <class... Elements>
void call(void (*kernel)(Elements*...), void** arguments) {
  call_in_order(kernel, arguments, Sequence<__integer_pack(int(sizeof...(Elements)))...>{});
}

// One letter for each parameter, as NumPy's `dtype.char`: f for float, or the unsigned integer of
// the same size.
template <class T> constexpr char LETTER = sizeof(T) == 1 ? 'B' : sizeof(T) == 2 ? 'H' : 'I';
template <> constexpr char LETTER<float> = 'f';
template <> constexpr char LETTER<const float> = 'f';

template <class... Elements>
const char* signature_of(void (*)(Elements*...)) {
  static const char letters[] = {LETTER<Elements>..., 0};
  return letters;
}

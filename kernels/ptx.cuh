// All inline PTX. The tests' emulator defines this header's guard and supplies the same functions.
#ifndef DLCORE_PTX
#define DLCORE_PTX

DEV char* shared_memory() {
  extern __shared__ __align__(128) char dynamic_shared[];
  return dynamic_shared;
}

DEV u32 shared_address(const void* pointer) { return u32(__cvta_generic_to_shared(pointer)); }

// ---- 16-bit floats. A pair's first element is in the low half, and rounding is to nearest even.

DEV float fp16_to_float(u16 bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

DEV u32 pack_fp16(float low, float high) {
  u32 pair;
#if __CUDA_ARCH__ >= 800
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
#else
  asm("{ .reg .f16 low, high; cvt.rn.f16.f32 low, %1; cvt.rn.f16.f32 high, %2;"
      "  mov.b32 %0, {low, high}; }"
      : "=r"(pair)
      : "f"(low), "f"(high));
#endif
  return pair;
}

DEV u32 pack_bf16(float low, float high) {  // sm_80 and later
  u32 pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

// Tensor cores ignore a float's low 13 bits, which would bias every product towards zero.
DEV u32 round_to_tf32(u32 bits) {  // sm_80 and later
  u32 rounded;
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(rounded) : "f"(__uint_as_float(bits)));
  return rounded;
}

// ---- Copies from global to shared memory that pass by the registers: sm_80 and later.

// Writes zeros, and reads nothing, unless `real`.
template <int BYTES>
DEV void copy_async(void* target, const void* source, bool real) {
  if constexpr (BYTES == 16) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(target)),
                 "l"(__cvta_generic_to_global(source)), "r"(real ? 16 : 0)
                 : "memory");
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;" ::"r"(shared_address(target)),
                 "l"(__cvta_generic_to_global(source)), "n"(BYTES), "r"(real ? BYTES : 0)
                 : "memory");
  }
}

DEV void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for all of this thread's groups of copies but the newest PENDING.
template <int PENDING>
DEV void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

// ---- Tensor cores. Lane 4 * g + t of a warp is called (g, t).

// Loads four 8 x 8 matrices of 16-bit elements. Lane 8 * q + r points at row r of matrix q.
// Lane (g, t) gets in `out[q]` elements 2t and 2t + 1 of row g, or if TRANSPOSED of column g.
template <bool TRANSPOSED>
DEV void load_matrices(u32 (&out)[4], const void* row) {
  if constexpr (TRANSPOSED) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(out[0]), "=r"(out[1]), "=r"(out[2]), "=r"(out[3])
                 : "r"(shared_address(row))
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(out[0]), "=r"(out[1]), "=r"(out[2]), "=r"(out[3])
                 : "r"(shared_address(row))
                 : "memory");
  }
}

// c (16 x 8) += a (16 rows x 32 bytes) * b (32 bytes x 8 columns), over a whole warp.
// Lane (g, t) holds word t of a 16-byte half of the depth:
//   a[0], a[1]: rows g and g + 8, first half      b0: column g, first half
//   a[2], a[3]: rows g and g + 8, second half     b1: column g, second half
//   c[0], c[1]: row g, columns 2t and 2t + 1      c[2], c[3]: row g + 8
#define DEFINE_MMA(name, shape, type)                                             \
  DEV void name(float(&c)[4], const u32(&a)[4], u32 b0, u32 b1) {                 \
    asm volatile("mma.sync.aligned." shape ".row.col.f32." type "." type ".f32 "  \
                 "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
                 : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                 \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1)); \
  }
DEFINE_MMA(mma_tf32, "m16n8k8", "tf32")  // these three: sm_80 and later
DEFINE_MMA(mma_bf16, "m16n8k16", "bf16")
DEFINE_MMA(mma_fp16, "m16n8k16", "f16")

// One half of the depth: all that sm_75 has.
DEV void mma_fp16_half(float (&c)[4], u32 a0, u32 a1, u32 b) {
  asm volatile("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 "
               "{%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
               : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
               : "r"(a0), "r"(a1), "r"(b));
}

#endif

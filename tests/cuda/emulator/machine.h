// What an emulated kernel (cuda.h) and the runtime (runtime.cpp) share.
#pragma once

struct Dim3 {
  unsigned x;
};
enum class Format { tf32, bf16, fp16 };

extern "C" {
extern Dim3 threadIdx, blockIdx;

char* emulated_shared_memory();
void emulated_barrier(int site);
void emulated_warp_barrier();
unsigned emulated_shuffle_xor(unsigned value, int distance);
void emulated_load_matrices(unsigned* out, const void* row, bool transposed);
// `halves` is how many 16-byte halves of the depth there are: a has two words for each, b one.
void emulated_mma(Format format, int halves, float* c, const unsigned* a, const unsigned* b);
void emulated_copy_async(void* target, const void* source, int bytes, bool real);
void emulated_commit_copies();
void emulated_wait_for_copies(int pending);
float emulated_fp16_to_float(unsigned short bits);
unsigned short emulated_float_to_fp16(float value);
}

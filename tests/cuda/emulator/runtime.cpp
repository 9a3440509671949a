// Runs a CUDA kernel on one CPU thread. Each CUDA thread is a fiber, and blocks run one by one.
//
// It is as unkind as CUDA allows. A warp runs alone until it meets a barrier, so warps drift as
// far apart as they can; shared memory starts as NaN and ends at a guard page; an asynchronous
// copy turns its target to NaN, and lands only at the wait that covers it.
#include <immintrin.h>
#include <setjmp.h>
#include <signal.h>
#include <string.h>
#include <sys/mman.h>

#include <vector>

#include "machine.h"

Dim3 threadIdx, blockIdx;

namespace {

constexpr int THREADS = 256, WARP = 32;
constexpr size_t PAGE = 4096, STACK = 128 << 10, MAX_SHARED = 256 << 10;

enum State { READY, AT_WARP, AT_BARRIER, DONE };

struct Copy {
  void* target;
  const void* source;  // null for zeros
  int bytes, group;
};

struct Fiber {
  void* stack_pointer;
  State state;
  int site;                     // of its barrier
  void (*together)(Fiber*);     // what its warp does once all lanes are here
  void* operands;
  int groups;                   // of copies, committed so far
  std::vector<Copy> copies;
};

Fiber fibers[THREADS], *current;
void *scheduler, **arguments;
void (*kernel)(void**);
char *stacks, *shared_end, *shared;
sigjmp_buf escape;
const char* failure;
long bank_conflicts;

[[noreturn]] void fail(const char* reason) {
  failure = reason;
  siglongjmp(escape, 1);
}

void on_signal(int signal) {
  fail(signal == SIGILL ? "a misaligned access, or an index outside a register array"
                        : "an access outside an array");
}

// Saves the callee-saved registers of the x86-64 System V convention, and changes stacks.
__attribute__((naked, noipa)) void switch_to(void** save, void* stack_pointer) {
  asm("push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15;"
      "mov %rsp, (%rdi); mov %rsi, %rsp;"
      "pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp;"
      "pop %rax; jmp *%rax");
}

void pause_as(State state) {
  current->state = state;
  switch_to(&current->stack_pointer, scheduler);
}

void fiber_main() {
  kernel(arguments);
  pause_as(DONE);
}

void meet_warp(void* operands, void (*together)(Fiber*)) {
  current->operands = operands;
  current->together = together;
  pause_as(AT_WARP);
}

template <class T>
T& operands(Fiber* warp, int lane) {
  return *static_cast<T*>(warp[lane].operands);
}

void run_warp(Fiber* warp, bool reverse) {
  for (;;) {
    int waiting = 0;
    for (int n = 0; n < WARP; ++n) {
      current = warp + (reverse ? WARP - 1 - n : n);
      threadIdx.x = current - fibers;
      if (current->state == READY) switch_to(&scheduler, current->stack_pointer);
      waiting += current->state == AT_WARP;
    }
    if (!waiting) return;
    for (int lane = 0; lane < WARP; ++lane) {
      if (waiting < WARP || warp[lane].together != warp->together) {
        fail("not all lanes reach a warp operation");
      }
      warp[lane].state = READY;
    }
    warp->together(warp);
  }
}

void run_block(bool reverse) {
  for (int n = 0; n < THREADS; ++n) {
    // Staggered, so that the tops of the stacks do not all share one cache set.
    void** top = reinterpret_cast<void**>(stacks + (n + 1) * STACK - n % 32 * 128);
    top[-2] = reinterpret_cast<void*>(fiber_main);
    fibers[n].stack_pointer = top - 8;
    fibers[n].state = READY;
    fibers[n].groups = 0;
    fibers[n].copies.clear();
  }
  for (;;) {
    for (int n = 0; n < THREADS; n += WARP) {
      run_warp(fibers + (reverse ? THREADS - WARP - n : n), reverse);
    }
    const State state = fibers[0].state;
    for (Fiber& fiber : fibers) {
      if (fiber.state != state || (state == AT_BARRIER && fiber.site != fibers[0].site)) {
        fail("not all threads reach a barrier");
      }
      fiber.state = READY;
    }
    if (state == DONE) return;
  }
}

char* reserve(size_t bytes) {
  return static_cast<char*>(
      mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
}

void reserve_memory() {
  stacks = reserve(THREADS * STACK);
  for (int n = 0; n < THREADS; ++n) mprotect(stacks + n * STACK, PAGE, PROT_NONE);
  shared_end = reserve(2 * MAX_SHARED) + MAX_SHARED;
  mprotect(shared_end, MAX_SHARED, PROT_NONE);
}

void check_shared(const void* pointer, int bytes) {
  const char* at = static_cast<const char*>(pointer);
  if (at < shared || at + bytes > shared_end) fail("an access outside shared memory");
  if ((at - shared) % bytes) fail("a misaligned access to shared memory");
}

struct MatrixLoad {
  unsigned* out;
  const unsigned short* row;
};

template <bool TRANSPOSED>
void load_matrices(Fiber* warp) {
  for (int matrix = 0; matrix < 4; ++matrix) {
    const auto row = [&](int n) { return operands<MatrixLoad>(warp, 8 * matrix + n).row; };
    unsigned banks = 0;
    for (int n = 0; n < 8; ++n) banks |= 1 << (reinterpret_cast<size_t>(row(n)) / 16 % 8);
    bank_conflicts += banks != 0xff;
    for (int lane = 0; lane < WARP; ++lane) {
      const int g = lane / 4, k = lane % 4 * 2;
      const unsigned low = TRANSPOSED ? row(k)[g] : row(g)[k];
      const unsigned high = TRANSPOSED ? row(k + 1)[g] : row(g)[k + 1];
      operands<MatrixLoad>(warp, lane).out[matrix] = low | high << 16;
    }
  }
}

struct Mma {
  Format format;
  int halves;
  float* c;
  const unsigned *a, *b;
};

float element(Format format, unsigned word, int which) {
  if (format == Format::tf32) return __builtin_bit_cast(float, word & 0xffffe000);
  const unsigned short bits = word >> 16 * which;
  return format == Format::fp16 ? _cvtsh_ss(bits) : __builtin_bit_cast(float, bits << 16);
}

void mma(Fiber* warp) {
  const Format format = operands<Mma>(warp, 0).format;
  const int halves = operands<Mma>(warp, 0).halves, per_word = format == Format::tf32 ? 1 : 2;
  float a[16][16], b[16][8], product[16][8] = {};
  for (int lane = 0; lane < WARP; ++lane) {
    const Mma& own = operands<Mma>(warp, lane);
    for (int half = 0; half < halves; ++half) {
      for (int which = 0; which < per_word; ++which) {
        const int g = lane / 4, k = (half * 4 + lane % 4) * per_word + which;
        a[g][k] = element(format, own.a[2 * half], which);
        a[g + 8][k] = element(format, own.a[2 * half + 1], which);
        b[k][g] = element(format, own.b[half], which);
      }
    }
  }
  for (int k = 0; k < halves * 4 * per_word; ++k) {
    for (int i = 0; i < 16; ++i) {
      for (int j = 0; j < 8; ++j) product[i][j] += a[i][k] * b[k][j];
    }
  }
  for (int lane = 0; lane < WARP; ++lane) {
    for (int e = 0; e < 4; ++e) {
      operands<Mma>(warp, lane).c[e] += product[lane / 4 + e / 2 * 8][lane % 4 * 2 + e % 2];
    }
  }
}

}  // namespace

extern "C" {

char* emulated_shared_memory() { return shared; }
float emulated_fp16_to_float(unsigned short bits) { return _cvtsh_ss(bits); }
unsigned short emulated_float_to_fp16(float value) { return _cvtss_sh(value, 0); }

void emulated_barrier(int site) {
  current->site = site;
  pause_as(AT_BARRIER);
}

void emulated_warp_barrier() {
  meet_warp(nullptr, [](Fiber*) {});
}

unsigned emulated_shuffle_xor(unsigned value, int distance) {
  struct Shuffle {
    unsigned given, taken;
    int distance;
  } own = {value, 0, distance};
  meet_warp(&own, [](Fiber* warp) {
    for (int lane = 0; lane < WARP; ++lane) {
      Shuffle& shuffle = operands<Shuffle>(warp, lane);
      shuffle.taken = operands<Shuffle>(warp, lane ^ shuffle.distance).given;
    }
  });
  return own.taken;
}

void emulated_load_matrices(unsigned* out, const void* row, bool transposed) {
  check_shared(row, 16);
  MatrixLoad own = {out, static_cast<const unsigned short*>(row)};
  meet_warp(&own, transposed ? load_matrices<true> : load_matrices<false>);
}

void emulated_mma(Format format, int halves, float* c, const unsigned* a, const unsigned* b) {
  Mma own = {format, halves, c, a, b};
  meet_warp(&own, mma);
}

void emulated_copy_async(void* target, const void* source, int bytes, bool real) {
  check_shared(target, bytes);
  if (reinterpret_cast<size_t>(source) % bytes) fail("a misaligned asynchronous copy");
  memset(target, 0xff, bytes);
  current->copies.push_back({target, real ? source : nullptr, bytes, current->groups});
}

void emulated_commit_copies() { ++current->groups; }

void emulated_wait_for_copies(int pending) {
  auto& copies = current->copies;
  auto copy = copies.begin();
  for (; copy != copies.end() && copy->group < current->groups - pending; ++copy) {
    if (copy->source) memcpy(copy->target, copy->source, copy->bytes);
    else memset(copy->target, 0, copy->bytes);
  }
  copies.erase(copies.begin(), copy);
}

long emulated_bank_conflicts() { return bank_conflicts; }

// Returns null, or what the kernel did wrong. With `reverse`, the last thread and block go first.
const char* emulated_launch(void (*entry)(void**), void** given, int blocks, int shared_bytes,
                            bool reverse) {
  if (!stacks) reserve_memory();
  kernel = entry, arguments = given, shared = shared_end - shared_bytes, failure = nullptr;

  const int signals[] = {SIGSEGV, SIGBUS, SIGILL};
  struct sigaction handler = {}, before[3];
  handler.sa_handler = on_signal;
  for (int n = 0; n < 3; ++n) sigaction(signals[n], &handler, &before[n]);
  const unsigned float_mode = _mm_getcsr();
  _mm_setcsr(float_mode | 0x8040);  // CuPy compiles with denormals flushed to zero

  if (!sigsetjmp(escape, 1)) {
    for (int n = 0; n < blocks; ++n) {
      blockIdx.x = reverse ? blocks - 1 - n : n;
      memset(shared, 0xff, shared_bytes);
      run_block(reverse);
    }
  }

  _mm_setcsr(float_mode);
  for (int n = 0; n < 3; ++n) sigaction(signals[n], &before[n], nullptr);
  return failure;
}
}

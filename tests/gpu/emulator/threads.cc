// Each thread of a block is a coroutine, and each warp runs as far ahead of the others as barriers allow, so that a
// missing barrier gives wrong results. Instructions follow NVIDIA's PTX manual.
#include <setjmp.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

#include "threads.h"

Index threadIdx, blockIdx;

namespace {

constexpr int MOST_COPIES = 256;
struct Copy { void* to; const void* from; int size, group; };
struct Thread { jmp_buf resume; State state; void* operands; int issued, arrived, groups; Copy copies[MOST_COPIES]; };
Thread threads[1024];
jmp_buf scheduler;
unsigned started;
const Kernel* kernel;
uint64_t* arguments;

void thread_main() {
  for (;;) {
    kernel->thread(arguments);
    Thread& self = threads[threadIdx.x];
    self.issued = self.arrived = self.groups = 0;
    emulated_pause(DONE, nullptr);
  }
}

void __attribute__((noinline)) resume(unsigned thread) {
  threadIdx.x = thread;
  if (_setjmp(scheduler)) return;
  if (thread < started) _longjmp(threads[thread].resume, 1);
  ucontext_t context;
  getcontext(&context);
  context.uc_stack.ss_sp = malloc(context.uc_stack.ss_size = 64 << 10);
  makecontext(&context, thread_main, 0);
  ++started;
  setcontext(&context);
}

// The fragments of mma.m16n8k32: element i of a lane's, where group = lane / 4 and member = lane % 4.
void multiply(Thread* warp) {
  int8_t a[16][32], b[8][32];
  for (int lane = 0; lane < 32; ++lane) {
    int group = lane / 4, member = lane % 4;
    auto own = (Fragments*)warp[lane].operands;
    for (int i = 0; i < 16; i += 4) {
      int row = i < 4 || (8 <= i && i < 12) ? group : group + 8;
      memcpy(&a[row][member * 4 + (i >= 8 ? 16 : 0)], &own->a[i / 4], 4);
    }
    for (int i = 0; i < 8; i += 4) memcpy(&b[group][member * 4 + (i >= 4 ? 16 : 0)], &own->b[i / 4], 4);
  }
  for (int lane = 0; lane < 32; ++lane) {
    for (int i = 0; i < 4; ++i) {
      int row = lane / 4 + (i < 2 ? 0 : 8), column = lane % 4 * 2 + i % 2, sum = 0;
      auto own = (Fragments*)warp[lane].operands;
      if (own->a_is_unsigned) for (int k = 0; k < 32; ++k) sum += uint8_t(a[row][k]) * b[column][k];
      else for (int k = 0; k < 32; ++k) sum += a[row][k] * b[column][k];
      own->c[i] = unsigned(own->c[i]) + sum;
    }
  }
}

// The fragments of mma.m16n8k16, where each word is two float16s.
void multiply_float16(Thread* warp) {
  float a[16][16], b[8][16];
  for (int lane = 0; lane < 32; ++lane) {
    int group = lane / 4, member = lane % 4;
    _Float16 left[8], right[4];
    auto own = (Float16Fragments*)warp[lane].operands;
    memcpy(left, own->a, sizeof left), memcpy(right, own->b, sizeof right);
    for (int i = 0; i < 8; ++i) a[i < 2 || (4 <= i && i < 6) ? group : group + 8][member * 2 + i % 2 + (i >= 4 ? 8 : 0)] = left[i];
    for (int i = 0; i < 4; ++i) b[group][member * 2 + i % 2 + (i >= 2 ? 8 : 0)] = right[i];
  }
  for (int lane = 0; lane < 32; ++lane) {
    for (int i = 0; i < 4; ++i) {
      int row = lane / 4 + (i < 2 ? 0 : 8), column = lane % 4 * 2 + i % 2;
      for (int k = 0; k < 16; ++k) ((Float16Fragments*)warp[lane].operands)->c[i] += a[row][k] * b[column][k];
    }
  }
}

// Lane 8 * m + r names row r of matrix m, and lane 4 * r + w gets word w of that row, or of column r if it transposes.
void load_matrices(Thread* warp) {
  for (int lane = 0; lane < 32; ++lane) {
    for (int matrix = 0; matrix < 4; ++matrix) {
      auto own = (Matrices*)warp[lane].operands;
      uint16_t pair[2];
      for (int half = 0; half < 2; ++half) {
        int across = lane / 4, along = lane % 4 * 2 + half;
        const int* row = ((Matrices*)warp[8 * matrix + (own->transposes ? along : across)].operands)->row;
        emulated_require(uintptr_t(row) % 16 == 0, "a row of ldmatrix is misaligned");
        memcpy(&pair[half], (const char*)row + 2 * (own->transposes ? across : along), 2);
      }
      memcpy(&own->words[matrix], pair, 4);
    }
  }
}

void shuffle(Thread* warp) {
  Shuffle given[32];
  for (int lane = 0; lane < 32; ++lane) given[lane] = *(Shuffle*)warp[lane].operands;
  for (int lane = 0; lane < 32; ++lane) *(Shuffle*)warp[lane].operands = given[given[lane].source];
}

void run_warp(unsigned first) {
  for (Thread* warp = threads + first;;) {
    for (unsigned lane = 0; lane < 32; ++lane) {
      resume(first + lane);
      emulated_require(warp[lane].state == warp->state, "only part of a warp reached an instruction that needs all");
    }
    if (warp->state >= AT_BARRIER) return;
    static void (*const by_state[])(Thread*) = {multiply, multiply_float16, load_matrices, shuffle};
    by_state[warp->state](warp);
  }
}

void run_block(unsigned size) {
  for (;;) {
    for (unsigned first = 0; first < size; first += 32) {
      run_warp(first);
      emulated_require(threads[first].state == threads->state, "only part of a block reached a barrier");
    }
    if (threads->state == DONE) return;
    int vote = 0;
    for (unsigned thread = 0; thread < size; ++thread) vote |= *(int*)threads[thread].operands;
    for (unsigned thread = 0; thread < size; ++thread) *(int*)threads[thread].operands = vote;
  }
}

}  // namespace

void emulated_require(bool condition, const char* fault) {
  if (!condition) fprintf(stderr, "emulator: %s\n", fault), abort();
}

void emulated_pause(State state, void* operands) {
  Thread& self = threads[threadIdx.x];
  self.state = state, self.operands = operands;
  if (!_setjmp(self.resume)) _longjmp(scheduler, 1);
}

// A copy spoils its target at once, and arrives only when it is waited for.
void emulated_copy(void* to, const void* from, int size) {
  Thread& self = threads[threadIdx.x];
  emulated_require(uintptr_t(to) % size == 0 && uintptr_t(from) % size == 0, "a cp.async is misaligned");
  emulated_require(self.issued - self.arrived < MOST_COPIES, "too many copies are on their way");
  memset(to, 0xA5, size);
  self.copies[self.issued++ % MOST_COPIES] = {to, from, size, self.groups};
}

void emulated_commit() { ++threads[threadIdx.x].groups; }

void emulated_wait(int pending) {
  for (Thread& self = threads[threadIdx.x]; self.arrived < self.issued; ++self.arrived) {
    Copy& copy = self.copies[self.arrived % MOST_COPIES];
    if (copy.group >= self.groups - pending) return;
    memcpy(copy.to, copy.from, copy.size);
  }
}

void emulated_launch(const Kernel* given, uint64_t* values, unsigned blocks, unsigned size, unsigned shared) {
  emulated_require(size % 32 == 0 && size <= 1024, "a block is not made of up to 32 whole warps");
  kernel = given, arguments = values;
  unsigned flags = __builtin_ia32_stmxcsr();
  __builtin_ia32_ldmxcsr(flags | kernel->float_flags);
  memset(kernel->dynamic_shared, 0x5A, MOST_SHARED);
  for (blockIdx.x = blocks; blockIdx.x--;) run_block(size);
  for (char* spare = kernel->dynamic_shared + shared; shared && spare < kernel->dynamic_shared + MOST_SHARED; ++spare)
    emulated_require(*spare == 0x5A, "a kernel wrote past its dynamic shared memory");
  __builtin_ia32_ldmxcsr(flags);
}

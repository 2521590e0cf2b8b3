#define _GNU_SOURCE
#include "pool.h"

#include <pthread.h>
#include <sched.h>
#include <setjmp.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

enum { CACHE_LINE = 64, HUGE_PAGE = 2 << 20, STACK_BYTES = 8 << 20, MAX_THREADS = 1024 };
enum { IDLE, OFFERED, TAKEN, DISMISSED };

// A parallel loop, as TVM generates it: each of `tasks` calls does its own part.
typedef struct {
  void* barrier;
  int32_t tasks;
} ParallelEnv;
typedef int (*Loop)(int task, ParallelEnv* env, void* closure);

typedef struct Block {
  struct Block* next;
  void* data;
  size_t size;
  bool is_used;
} Block;

typedef struct {
  atomic_int state;
  atomic_bool is_asleep;
  char apart[CACHE_LINE];  // from what only its own thread touches
  RelayqPool* pool;
  int number;
  pthread_t thread;
  pthread_mutex_t lock;
  pthread_cond_t woken;
  Block* scratch;
  jmp_buf* escape;
  bool is_in_loop;
} Worker;

struct RelayqPool {
  Loop loop;
  void* closure;
  ParallelEnv env;
  atomic_int status;
  int spins, count;
  pid_t process;
  Worker* workers[MAX_THREADS];  // the first stands for the caller
};

// TVM's code passes no context to its runtime.
static _Thread_local Worker* self;

void* relayq_allocate(size_t size) {
  void* data;
  size_t alignment = size >= HUGE_PAGE / 2 ? HUGE_PAGE : CACHE_LINE;
  if (size > SIZE_MAX / 2) return NULL;
  size = (size + CACHE_LINE + alignment - 1) / alignment * alignment;
  if (posix_memalign(&data, alignment, size)) return NULL;
  if (alignment == HUGE_PAGE) madvise(data, size, MADV_HUGEPAGE);
  return data;
}

// Kernels don't check for null, so a failure leaves them by a jump.
static void* take_scratch(int device, int device_number, uint64_t size, int kind, int bits) {
  Block* block = self->scratch;
  while (block && block->is_used) block = block->next;
  if (!block && (block = calloc(1, sizeof *block))) block->next = self->scratch, self->scratch = block;
  if (block && (!block->data || block->size < size)) {
    free(block->data);
    block->data = size == (size_t)size ? relayq_allocate(block->size = size) : NULL;
  }
  if (!block || !block->data) {
    atomic_store(&self->pool->status, RELAYQ_NO_MEMORY);
    _longjmp(*self->escape, 1);
  }
  block->is_used = true;
  return block->data;
}

static int return_scratch(int device, int device_number, void* data) {
  for (Block* block = self->scratch; block; block = block->next) block->is_used &= block->data != data;
  return 0;
}

static void note_failure(RelayqPool* pool) {
  atomic_compare_exchange_strong(&pool->status, &(int){RELAYQ_DONE}, RELAYQ_FAILED);
}

static void run_task(int task) {
  jmp_buf here, *outer = self->escape;
  self->escape = &here, self->is_in_loop = true;
  if (!_setjmp(here))
    if (self->pool->loop(task, &self->pool->env, self->pool->closure)) note_failure(self->pool);
  self->escape = outer, self->is_in_loop = false;
}

static bool is_called(Worker* worker) { return atomic_load(&worker->state) != IDLE; }

static void await_call(Worker* worker) {
  for (int spin = 0; spin < worker->pool->spins; ++spin, sched_yield())
    if (is_called(worker)) return;
  pthread_mutex_lock(&worker->lock);
  atomic_store(&worker->is_asleep, true);
  // Even if the offer is gone by the time it wakes, the next will follow soon.
  if (!is_called(worker)) pthread_cond_wait(&worker->woken, &worker->lock);
  atomic_store(&worker->is_asleep, false);
  pthread_mutex_unlock(&worker->lock);
}

static void call(Worker* worker, int state) {
  atomic_store(&worker->state, state);
  if (!atomic_load(&worker->is_asleep)) return;
  pthread_mutex_lock(&worker->lock);
  pthread_cond_signal(&worker->woken);
  pthread_mutex_unlock(&worker->lock);
}

static bool claim(Worker* worker, int state) {
  return atomic_load(&worker->state) == OFFERED && atomic_compare_exchange_strong(&worker->state, &(int){OFFERED}, state);
}

static void* serve(void* worker) {
  for (self = worker; atomic_load(&self->state) != DISMISSED; await_call(self)) {
    if (!claim(self, TAKEN)) continue;
    run_task(self->number);
    atomic_store(&self->state, IDLE);
  }
  return NULL;
}

static int launch(Loop loop, void* closure, int wanted) {
  RelayqPool* pool = self->pool;
  int tasks = pool->env.tasks;
  if (tasks == 1 || self->is_in_loop) return loop(0, &(ParallelEnv){.tasks = 1}, closure);
  pool->loop = loop, pool->closure = closure;
  for (int n = 1; n < tasks; ++n) call(pool->workers[n], OFFERED);
  run_task(0);
  // A thread that has not begun by now may have no core, and would keep the others waiting.
  for (int n = tasks - 1; n > 0; --n)
    if (claim(pool->workers[n], IDLE)) run_task(n);
  for (int n = 1; n < tasks; ++n)
    while (is_called(pool->workers[n])) sched_yield();
  return atomic_load(&pool->status) ? -1 : 0;
}

static void ignore_message(const char* message) {}

// TVM's code calls its runtime through these.
int (*__TVMBackendParallelLaunch)(Loop, void*, int) = launch;
void* (*__TVMBackendAllocWorkspace)(int, int, uint64_t, int, int) = take_scratch;
int (*__TVMBackendFreeWorkspace)(int, int, void*) = return_scratch;
void (*__TVMAPISetLastError)(const char*) = ignore_message;

static void release_scratch(Worker* worker) {
  for (Block* block; (block = worker->scratch); free(block)) worker->scratch = block->next, free(block->data);
}

// With every signal blocked, so that those go to the program's own threads.
static bool start_thread(Worker* worker) {
  pthread_attr_t attributes;
  sigset_t all, before;
  sigfillset(&all);
  // A fault that is blocked ends the process before the program's own handler can report it.
  sigdelset(&all, SIGILL), sigdelset(&all, SIGSEGV), sigdelset(&all, SIGBUS), sigdelset(&all, SIGFPE);
  pthread_attr_init(&attributes);
  pthread_attr_setstacksize(&attributes, STACK_BYTES);
  pthread_sigmask(SIG_SETMASK, &all, &before);
  bool has_started = !pthread_create(&worker->thread, &attributes, serve, worker);
  pthread_sigmask(SIG_SETMASK, &before, NULL);
  pthread_attr_destroy(&attributes);
  return has_started;
}

static bool add_worker(RelayqPool* pool) {
  Worker* worker = pool->count < MAX_THREADS ? relayq_allocate(sizeof *worker) : NULL;
  if (!worker) return false;
  *worker = (Worker){
      .pool = pool, .number = pool->count, .lock = PTHREAD_MUTEX_INITIALIZER, .woken = PTHREAD_COND_INITIALIZER};
  if (pool->count && !start_thread(worker)) return free(worker), false;
  pool->workers[pool->count++] = worker;
  return true;
}

// A forked child has the workers, but not their threads.
static void dismiss_workers(RelayqPool* pool) {
  while (pool->count) {
    Worker* worker = pool->workers[--pool->count];
    if (worker->number && pool->process == getpid()) {
      call(worker, DISMISSED), pthread_join(worker->thread, NULL);
      pthread_cond_destroy(&worker->woken);  // glibc's oldest version of it, which the loader binds, allocates
    }
    release_scratch(worker);
    free(worker);
  }
  pool->process = getpid();
}

RelayqPool* relayq_pool_create(int spins) {
  RelayqPool* pool = calloc(1, sizeof *pool);
  if (pool) pool->spins = spins;
  return pool;
}

void relayq_pool_destroy(RelayqPool* pool) {
  if (pool) dismiss_workers(pool);
  free(pool);
}

typedef union {
  int64_t number;
  RelayqTensor* tensor;
} Value;

static int enter(void (*entry)(void), RelayqTensor* tensors, int count, int64_t first, int64_t last) {
  enum { INTEGER = RELAY ? 0 : 1, TENSOR = 7 };
  Value values[count + 2];
  int kinds[count + 2];
  struct {
    int32_t kind, zero;
    Value value;
  } tagged[count + 2], result = {0};
  for (int n = 0; n < count + 2; ++n) {
    values[n].number = n < count ? 0 : n == count ? first : last;
    if (n < count) values[n].tensor = &tensors[n];
    tagged[n].kind = kinds[n] = n < count ? TENSOR : INTEGER, tagged[n].zero = 0, tagged[n].value = values[n];
  }
  if (RELAY)
    return ((int (*)(Value*, int*, int, Value*, int*, void*))entry)(values, kinds, count + 2, &result.value, &result.kind, 0);
  return ((int (*)(void*, void*, int, void*))entry)(NULL, tagged, count + 2, &result);
}

int relayq_pool_run(RelayqPool* pool, int threads, void (*entry)(void), RelayqTensor* tensors, int count, int64_t first,
                    int64_t last) {
  if (pool->process != getpid()) dismiss_workers(pool);
  // If the system refuses a thread, fewer give the same results.
  while (pool->count < threads && add_worker(pool)) continue;
  if (!pool->count) return RELAYQ_NO_MEMORY;
  pool->env.tasks = threads < pool->count ? threads : pool->count;
  atomic_store(&pool->status, RELAYQ_DONE);
  jmp_buf here;
  self = pool->workers[0], self->escape = &here;
  if (!_setjmp(here))
    if (enter(entry, tensors, count, first, last)) note_failure(pool);
  int status = atomic_load(&pool->status);
  for (int n = 0; status && n < pool->count; ++n) release_scratch(pool->workers[n]);
  return status;
}

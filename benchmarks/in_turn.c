// This is pool.c, but it can run the threads' partitions of each parallel loop in turn on two cores, and time each.
#define relayq_pool_run run_on_pool
#include "pool.c"
#undef relayq_pool_run

#include <time.h>

static int (*launch_on_pool)(Loop, void*, int);
static int cpus[2], partitions, launches, capacity;
static double *times, last_end, run_seconds;
static const volatile char* ballast;
static size_t ballast_bytes;

static double seconds_now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec + 1e-9 * time.tv_nsec;
}

static void pin(pthread_t thread, int cpu) {
  cpu_set_t set;
  CPU_ZERO(&set);
  CPU_SET(cpu, &set);
  pthread_setaffinity_np(thread, sizeof set, &set);
}

static int do_nothing(void) { return 0; }

// The caller gets the first CPU, and all the other threads share the second. It returns the CPUs that they had.
static cpu_set_t pin_threads(RelayqPool* pool, int threads) {
  cpu_set_t before;
  run_on_pool(pool, threads, (void (*)(void))do_nothing, NULL, 0, 0, 0);
  pthread_getaffinity_np(pthread_self(), sizeof before, &before);
  for (int n = 0; n < pool->count; ++n) pin(n ? pool->workers[n]->thread : pthread_self(), cpus[n > 0]);
  return before;
}

static void free_threads(RelayqPool* pool, cpu_set_t set) {
  for (int n = 0; n < pool->count; ++n)
    pthread_setaffinity_np(n ? pool->workers[n]->thread : pthread_self(), sizeof set, &set);
}

void use_cpus(int first, int second) { cpus[0] = first, cpus[1] = second; }

typedef struct {
  Loop loop;
  void* closure;
  double* seconds;
  atomic_int turn;
} Turns;

// Neighbours run on different cores, so their data must travel. Going backwards, none finds a neighbour to steal from.
static int take_turns(int side, ParallelEnv* env, void* argument) {
  Turns* turns = argument;
  int failed = 0;
  for (int task = partitions - 1; task >= 0; --task) {
    if (task % 2 != side) continue;
    while (atomic_load(&turns->turn) != task) sched_yield();
    for (size_t at = 0; at < ballast_bytes; at += CACHE_LINE) ballast[at];
    double start = seconds_now();
    failed |= turns->loop(task, &(ParallelEnv){.tasks = partitions}, turns->closure);
    turns->seconds[task] = seconds_now() - start;
    atomic_store(&turns->turn, task - 1);
  }
  return failed;
}

static int launch_in_turn(Loop loop, void* closure, int wanted) {
  if (!partitions || self->is_in_loop) return launch_on_pool(loop, closure, wanted);
  if (launches + 1 == capacity) return -1;
  double serial = seconds_now() - last_end, *row = times + (size_t)launches++ * (partitions + 1);
  row[0] = serial;
  int failed = launch_on_pool(take_turns, &(Turns){loop, closure, row + 1, partitions - 1}, 0);
  last_end = seconds_now();
  return failed;
}

__attribute__((constructor)) static void intercept(void) {
  launch_on_pool = __TVMBackendParallelLaunch, __TVMBackendParallelLaunch = launch_in_turn;
}

// Each launch of the next run fills a row of `table`: the seconds since the last one ended, and each partition's.
// One more row gets the time that remains. Reading `evicting` before each partition empties the core's own caches.
void start_in_turn(int count, double* table, int rows, const char* evicting, size_t bytes) {
  partitions = count, times = table, capacity = rows, launches = 0, ballast = evicting, ballast_bytes = bytes;
}

int rows_filled(void) { return launches + 1; }
double seconds_of_run(void) { return run_seconds; }

int relayq_pool_run(RelayqPool* pool, int threads, void (*entry)(void), RelayqTensor* tensors, int count, int64_t first,
                    int64_t last) {
  cpu_set_t before;
  if (partitions) before = pin_threads(pool, threads = 2);
  double start = last_end = seconds_now();
  int status = run_on_pool(pool, threads, entry, tensors, count, first, last);
  double end = seconds_now();
  run_seconds = end - start;
  if (!partitions) return status;
  free_threads(pool, before);
  double* row = times + (size_t)launches * (partitions + 1);
  row[0] = end - last_end;
  while (partitions) row[partitions--] = 0;
  return status;
}

// A launch whose partitions do nothing but wait: the caller's for the first time, and the others for the second.
typedef struct {
  double seconds[2], start, first_began, first_ended, end;
} Trial;
static Trial* trials;
static int trial_count;

static int wait_out(int task, ParallelEnv* env, void* closure) {
  // The other threads leave the trial alone, as a kernel would only read its closure.
  double began = seconds_now(), end = began + ((double*)closure)[task > 0], time;
  while ((time = seconds_now()) < end) continue;
  if (!task) trials->first_began = began, trials->first_ended = time;
  return 0;
}

static int run_trials(void) {
  for (; trial_count--; ++trials) {
    _Alignas(CACHE_LINE) double closure[CACHE_LINE / sizeof(double)] = {trials->seconds[0], trials->seconds[1]};
    double start = seconds_now();
    launch_on_pool(wait_out, closure, 0);
    trials->end = seconds_now(), trials->start = start;
  }
  return 0;
}

// Every cache line that the caller needs from one of the other threads is in another core, as on a larger machine.
void time_launches(int threads, Trial* table, int rows) {
  RelayqPool* pool = relayq_pool_create(RELAYQ_SPINS);
  cpu_set_t before = pin_threads(pool, threads);
  trials = table, trial_count = rows;
  run_on_pool(pool, threads, (void (*)(void))run_trials, NULL, 0, 0, 0);
  free_threads(pool, before);
  relayq_pool_destroy(pool);
}

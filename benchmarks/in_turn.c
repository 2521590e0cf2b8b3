// This is pool.c, but it can run the threads' partitions of each parallel loop in turn on one core, and time each.
#define relayq_pool_run run_on_pool
#include "pool.c"
#undef relayq_pool_run

#include <time.h>

static int (*launch_on_pool)(Loop, void*, int);
static int turns, launches, capacity;
static bool is_in_turn;
static double *times, last_end, run_seconds;
static const volatile char* ballast;
static size_t ballast_bytes;

static double seconds_now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec + 1e-9 * time.tv_nsec;
}

static int launch_in_turn(Loop loop, void* closure, int wanted) {
  if (!turns) return launch_on_pool(loop, closure, wanted);
  if (is_in_turn) return loop(0, &(ParallelEnv){.tasks = 1}, closure);
  if (launches + 1 == capacity) return -1;
  double* row = times + (size_t)launches++ * (turns + 1);
  row[0] = seconds_now() - last_end;
  int failed = 0;
  is_in_turn = true;
  // Going backwards, no partition gains from what the one before it prefetched.
  for (int task = turns - 1; task >= 0; --task) {
    for (size_t at = 0; at < ballast_bytes; at += CACHE_LINE) ballast[at];
    double start = seconds_now();
    failed |= loop(task, &(ParallelEnv){.tasks = turns}, closure);
    row[1 + task] = (last_end = seconds_now()) - start;
  }
  is_in_turn = false;
  return failed;
}

__attribute__((constructor)) static void intercept(void) {
  launch_on_pool = __TVMBackendParallelLaunch, __TVMBackendParallelLaunch = launch_in_turn;
}

// Each launch of the next run fills a row of `table`: the seconds since the last one ended, and those of each partition.
// One more row gets the time that remains. Reading `evicting` before each partition empties the core's own caches.
void start_in_turn(int count, double* table, int rows, const char* evicting, size_t bytes) {
  turns = count, times = table, capacity = rows, launches = 0, ballast = evicting, ballast_bytes = bytes;
}

int rows_filled(void) { return launches + 1; }
double seconds_of_run(void) { return run_seconds; }

int relayq_pool_run(RelayqPool* pool, int threads, void (*entry)(void), RelayqTensor* tensors, int count, int64_t first,
                    int64_t last) {
  double start = last_end = seconds_now();
  int status = run_on_pool(pool, threads, entry, tensors, count, first, last);
  double end = seconds_now();
  run_seconds = end - start;
  if (!turns) return status;
  double* row = times + (size_t)launches * (turns + 1);
  row[0] = end - last_end;
  while (turns) row[turns--] = 0;
  return status;
}

// A launch whose partitions do nothing but wait: the caller's for the first time, and the others for the second.
typedef struct {
  double seconds[2], start, first_began, first_ended, end;
} Trial;
static Trial* trials;
static int trial_count, callers_cpu;

static void move_to(int cpu) {
  cpu_set_t cpus;
  CPU_ZERO(&cpus);
  CPU_SET(cpu, &cpus);
  sched_setaffinity(0, sizeof cpus, &cpus);
}

static int wait_out(int task, ParallelEnv* env, void* closure) {
  // The other threads leave the trial alone, as a kernel would only read its closure.
  double began = seconds_now(), end = began + ((double*)closure)[task > 0], time;
  while ((time = seconds_now()) < end) continue;
  if (!task) trials->first_began = began, trials->first_ended = time;
  return 0;
}

static int run_trials(void) {
  move_to(callers_cpu);
  for (; trial_count--; ++trials) {
    _Alignas(CACHE_LINE) double closure[CACHE_LINE / sizeof(double)] = {trials->seconds[0], trials->seconds[1]};
    double start = seconds_now();
    launch_on_pool(wait_out, closure, 0);
    trials->end = seconds_now(), trials->start = start;
  }
  return 0;
}

// All threads but the caller share one CPU, so every cache line that the caller needs of theirs is in another core.
void time_launches(int threads, Trial* table, int rows, int own_cpu, int other_cpu) {
  cpu_set_t before;
  sched_getaffinity(0, sizeof before, &before);
  move_to(other_cpu);
  RelayqPool* pool = relayq_pool_create(RELAYQ_SPINS);
  trials = table, trial_count = rows, callers_cpu = own_cpu;
  run_on_pool(pool, threads, (void (*)(void))run_trials, NULL, 0, 0, 0);
  relayq_pool_destroy(pool);
  sched_setaffinity(0, sizeof before, &before);
}

// Preloaded, this gives a process AMX: the CPU traps each tile instruction, and a handler does what Intel's manual says.
// It also answers for Linux, which must be asked first. Whatever would fault on a real machine ends the process.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <signal.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdint.h>
#include <string.h>
#include <sys/syscall.h>
#include <ucontext.h>
#include <unistd.h>

enum { TILES = 8, ROWS = 16, BYTES = 64, MOST_RANGES = 64 };

typedef struct {
  uint8_t palette, start_row, reserved[14];
  uint16_t bytes[16];
  uint8_t rows[16];
} Configuration;

static __thread __attribute__((tls_model("initial-exec"))) struct {
  Configuration configuration;
  uint8_t tiles[TILES][ROWS][BYTES];
  int has_multiplied;
} own;

// For the tests to set and read.
int amx_is_real, amx_refuses;
atomic_int amx_multiplies, amx_threads, amx_configured_threads;

static atomic_int is_granted;
static struct { uintptr_t start, end; } ranges[MOST_RANGES];
static int range_count;

static void require(int condition, const char* problem) {
  if (condition) return;
  (void)!write(2, problem, strlen(problem));
  _exit(70);
}

// Once there is one such range, every row that is loaded must lie within one.
void amx_allow(uintptr_t start, size_t size) {
  require(range_count < MOST_RANGES, "too many ranges");
  ranges[range_count].start = start, ranges[range_count++].end = start + size;
}

long syscall(long number, ...) {
  long a[6];
  va_list list;
  va_start(list, number);
  for (int i = 0; i < 6; ++i) a[i] = va_arg(list, long);
  va_end(list);
  if (number == SYS_arch_prctl && a[0] == 0x1023 && a[1] == 18) {
    if (amx_refuses) return errno = EPERM, -1;
    if (!amx_is_real) return is_granted = 1, 0;
  }
  static long (*_Atomic next)(long, ...);
  if (!next) next = dlsym(RTLD_NEXT, "syscall");
  return next(number, a[0], a[1], a[2], a[3], a[4], a[5]);
}

static void configure(Configuration given) {
  require(given.palette <= 1, "no such palette");
  if (given.palette) {
    for (int i = 0; i < 14; ++i) require(!given.reserved[i], "a reserved byte is set");
    for (int i = 0; i < 16; ++i) {
      require(i < TILES || !(given.rows[i] || given.bytes[i]), "a reserved byte is set");
      require(given.rows[i] <= ROWS && given.bytes[i] <= BYTES, "a tile is too large");
      require(!given.rows[i] == !given.bytes[i], "a tile is half empty");
    }
  }
  amx_configured_threads += given.palette - own.configuration.palette;
  own.configuration = given.palette ? given : (Configuration){0};
  memset(own.tiles, 0, sizeof own.tiles);
}

static void check(int tile) {
  require(own.configuration.palette, "the tiles aren't configured");
  require(tile < TILES && own.configuration.rows[tile], "a tile has no shape");
  require(is_granted, "Linux hasn't granted the tiles");
}

static void move(int tile, uintptr_t start, int64_t stride, int is_load) {
  check(tile);
  int first = own.configuration.start_row, rows = own.configuration.rows[tile], bytes = own.configuration.bytes[tile];
  require(bytes % 4 == 0 && first < rows, "a tile can't be moved in that shape");
  if (is_load) memset(own.tiles[tile][first], 0, (ROWS - first) * BYTES);
  for (int row = first; row < rows; ++row) {
    uintptr_t at = start + row * stride;
    int is_owned = !range_count;
    for (int i = 0; i < range_count; ++i) is_owned |= ranges[i].start <= at && at + bytes <= ranges[i].end;
    require(is_owned || !is_load, "a load leaves its tensor");
    is_load ? memcpy(own.tiles[tile][row], (void*)at, bytes) : memcpy((void*)at, own.tiles[tile][row], bytes);
  }
}

static float half(const uint8_t* row, int n) {
  union { uint32_t bits; float value; } x = {(uint32_t)(row[2 * n] | row[2 * n + 1] << 8) << 16};
  return x.value;
}

static void multiply(int sums, int data, int weights, int are_halves) {
  const uint8_t* rows = own.configuration.rows;
  const uint16_t* bytes = own.configuration.bytes;
  check(sums), check(data), check(weights);
  require(sums != data && sums != weights && data != weights, "a multiply names a tile twice");
  require(rows[sums] == rows[data] && bytes[sums] == bytes[weights] && bytes[sums] % 4 == 0 &&
              bytes[data] == 4 * rows[weights], "the tiles' shapes don't match");
  for (int m = 0; m < rows[sums]; ++m) {
    union { uint32_t whole; float real; } totals[BYTES / 4];
    memcpy(totals, own.tiles[sums][m], BYTES);
    for (int k = 0; k < bytes[data] >> are_halves; ++k)
      for (int n = 0; n < bytes[sums] / 4; ++n)
        if (are_halves) totals[n].real += half(own.tiles[data][m], k) * half(own.tiles[weights][k / 2], 2 * n + k % 2);
        else totals[n].whole += own.tiles[data][m][k] * (int8_t)own.tiles[weights][k / 4][4 * n + k % 4];
    memcpy(own.tiles[sums][m], totals, BYTES);
  }
  amx_multiplies++, amx_threads += !own.has_multiplied, own.has_multiplied = 1;
}

static void on_illegal_instruction(int number, siginfo_t* info, void* context) {
  static const int names[] = {REG_RAX, REG_RCX, REG_RDX, REG_RBX, REG_RSP, REG_RBP, REG_RSI, REG_RDI,
                              REG_R8,  REG_R9,  REG_R10, REG_R11, REG_R12, REG_R13, REG_R14, REG_R15};
  enum { NONE, P66, PF3, PF2 };
  greg_t* registers = ((ucontext_t*)context)->uc_mcontext.gregs;
  const uint8_t *code = (const uint8_t*)registers[REG_RIP], *end = code + 5;
  // Three bytes of VEX, for the map 0F38 with W and L clear, then the opcode and ModRM.
  require(code[0] == 0xC4 && (code[1] & 31) == 2 && !(code[2] & 0x84), "an illegal instruction that isn't AMX's");
  int high = ~code[1], prefix = code[2] & 3, third = ~code[2] >> 3 & 15, opcode = code[3], mode = code[4] >> 6;
  int reg = (code[4] >> 3 & 7) | (high >> 4 & 8), rm = (code[4] & 7) | (high >> 2 & 8);
  int in_memory = mode != 3, has_sib = in_memory && rm % 8 == 4;
  int64_t base = 0, scaled = 0;
  if (in_memory) {
    if (has_sib) {
      int sib = *end++, index = (sib >> 3 & 7) | (high >> 3 & 8);
      scaled = index == 4 ? 0 : (uint64_t)registers[names[index]] << (sib >> 6), rm = (sib & 7) | (rm & 8);
    }
    int lacks_base = mode == 0 && rm % 8 == 5;
    int32_t displacement = 0;
    if (mode == 1) displacement = (int8_t)*end++;
    if (mode == 2 || lacks_base) memcpy(&displacement, end, 4), end += 4;
    base = displacement + (!lacks_base ? registers[names[rm]] : has_sib ? 0 : (int64_t)end);
  }
  int is_setup = opcode == 0x49 && !third;
  if (is_setup && in_memory && !reg && prefix == NONE) {
    Configuration given;
    configure(*(Configuration*)memcpy(&given, (void*)(base + scaled), sizeof given));
  } else if (is_setup && in_memory && !reg && prefix == P66) {
    memcpy((void*)(base + scaled), &own.configuration, sizeof own.configuration);
  } else if (is_setup && code[4] == 0xC0 && prefix == NONE) {
    configure((Configuration){0});
  } else {
    if (is_setup && !in_memory && !rm && prefix == PF2) check(reg), memset(own.tiles[reg], 0, ROWS * BYTES);
    else if (opcode == 0x4B && has_sib && !third && prefix >= PF3) move(reg, base, scaled, prefix == PF2);
    else if (opcode == 0x5E && !in_memory && prefix == P66) multiply(reg, rm, third, 0);
    else if (opcode == 0x5C && !in_memory && prefix == PF3) multiply(reg, rm, third, 1);
    else require(0, "an instruction that the emulator lacks");
    own.configuration.start_row = 0;
  }
  registers[REG_RIP] = (greg_t)end;
}

// On a CPU with AMX, the instructions run for real, and only a refusal is played.
void amx_start(int is_real) {
  struct sigaction action = {.sa_sigaction = on_illegal_instruction, .sa_flags = SA_SIGINFO};
  if (!(amx_is_real = is_real)) sigaction(SIGILL, &action, 0);
}

// What another library might run on the same thread. The assembler encodes these, which checks the decoding above.
void other_configure(const void* block) { __asm__ volatile("ldtilecfg (%0)" ::"r"(block) : "memory"); }
void other_read_configuration(void* block) { __asm__ volatile("sttilecfg (%0)" ::"r"(block) : "memory"); }
void other_multiply(void* sums, const void* data, const void* weights) {
  __asm__ volatile(
      "tilezero %%tmm0; tileloadd (%1,%3,2), %%tmm1; tileloadd (%2,%3,2), %%tmm2;"
      "tdpbusd %%tmm2, %%tmm1, %%tmm0; tilestored %%tmm0, (%0,%3,2)" ::"r"(sums), "r"(data), "r"(weights), "r"(32L)
      : "memory");
}

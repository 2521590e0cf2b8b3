// CUDA C for a CPU's compiler. Whatever involves other threads is left to the scheduler in threads.cc.
#include <stdint.h>

#include "threads.h"

#define __global__
#define __device__
#define __forceinline__ inline
#define __shared__ static
#define __launch_bounds__(...)
#define CUDART_INF_F __builtin_inff()
#define CUDART_INF __builtin_inf()
#define CUDART_NAN_F __builtin_nanf("")
#define CUDART_NAN __builtin_nan("")
#define INFINITY CUDART_INF_F

#define MATH(name) \
  template <class... Rest> float name##f(float x, Rest... rest) { return __builtin_##name##f(x, rest...); } \
  template <class... Rest> double name(double x, Rest... rest) { return __builtin_##name(x, rest...); }
MATH(exp) MATH(log) MATH(erf) MATH(tanh) MATH(pow) MATH(sqrt) MATH(fabs) MATH(floor) MATH(ceil)
MATH(sin) MATH(cos) MATH(atan)
#define LIBDEVICE(name) extern "C" float __nv_##name(float x) { return name(x); }
LIBDEVICE(expf) LIBDEVICE(logf) LIBDEVICE(erff) LIBDEVICE(tanhf) LIBDEVICE(sinf) LIBDEVICE(cosf)
extern "C" float __nv_fmaf(float x, float y, float z) { return __builtin_fmaf(x, y, z); }
extern "C" float __nv_powf(float x, float y) { return powf(x, y); }

// Fast math takes a power by its logarithm, and flushes denormals.
#ifdef FAST_MATH
#define powf(x, y) expf((y) * logf(x))
extern "C" { int emulated_float_flags = 0x8040; }
#else
extern "C" { int emulated_float_flags = 0; }
#endif

template <class T, int N> struct alignas(sizeof(T) * N) Vector { T lanes[N]; };
typedef Vector<char, 2> char2;
typedef Vector<char, 4> char4;
typedef Vector<unsigned char, 2> uchar2;
typedef Vector<short, 2> short2;
typedef Vector<short, 4> short4;
typedef Vector<int, 2> int2;
typedef Vector<int, 4> int4;
typedef Vector<unsigned, 2> uint2;
typedef Vector<unsigned, 4> uint4;
typedef Vector<float, 2> float2;
typedef Vector<float, 4> float4;

template <class A, class B> auto max(A a, B b) { return a != a || a < b ? b : a; }
template <class A, class B> auto min(A a, B b) { return a != a || b < a ? b : a; }
inline float fmaxf(float a, float b) { return max(a, b); }
inline int __float_as_int(float x) { return __builtin_bit_cast(int, x); }
inline float __int_as_float(int x) { return __builtin_bit_cast(float, x); }
inline int __float2int_rz(float x) { return x != x ? 0 : x >= 0x1p31f ? INT32_MAX : x <= -0x1p31f ? INT32_MIN : int(x); }
inline float __fmul_rn(float a, float b) { volatile float rounded = a * b; return rounded; }
inline float __fdiv_rn(float a, float b) { return a / b; }
inline float __fsqrt_rn(float a) { return sqrtf(a); }

inline int __dp4a(int a, int b, int c) {
  for (int i = 0; i < 32; i += 8) c += int8_t(a >> i) * int8_t(b >> i);
  return c;
}

inline unsigned __byte_perm(unsigned low, unsigned high, unsigned picks) {
  unsigned result = 0;
  for (int i = 0; i < 4; ++i) result |= unsigned(uint8_t((uint64_t(high) << 32 | low) >> 8 * (picks >> 4 * i & 7))) << 8 * i;
  return result;
}

// Blocks run one after another.
inline void __threadfence() {}
template <class T> void __stcg(T* to, T value) { *to = value; }
template <class T> T __ldcg(const T* from) { return *from; }
inline unsigned atomicInc(unsigned* counter, unsigned most) {
  unsigned old = *counter;
  return *counter = old >= most ? 0 : old + 1, old;
}

inline int __syncthreads_or(int vote) { return emulated_pause(AT_BARRIER, &vote), vote; }
inline void __syncthreads() { __syncthreads_or(0); }

template <class T> T __shfl_sync(unsigned, T value, int source, int width) {
  Shuffle own = {0, int(threadIdx.x % 32 / width * width + source % width)};
  *(T*)&own.bits = value;
  return emulated_pause(AT_SHUFFLE, &own), *(T*)&own.bits;
}
template <class T> T __shfl_xor_sync(unsigned mask, T value, int flip) {
  return __shfl_sync(mask, value, threadIdx.x ^ flip, 32);
}

// An address in shared memory has 32 bits.
static char shared_window;
alignas(16) static char dynamic_shared[MOST_SHARED];
inline uint64_t __cvta_generic_to_shared(const void* pointer) { return (const char*)pointer - &shared_window; }
inline char* generic(unsigned address) { return &shared_window + int(address); }

// Each `asm` becomes a call of the function that is named after its instruction.
inline void dp4a_u32_s32(int& d, int a, int b, int c) {
  for (int i = 0; i < 32; i += 8) c += uint8_t(a >> i) * int8_t(b >> i);
  d = c;
}

#define MMA(type, is_unsigned) \
  inline void mma_sync_aligned_m16n8k32_row_col_s32_##type##_s8_s32( \
      int& d0, int& d1, int& d2, int& d3, int a0, int a1, int a2, int a3, int b0, int b1, int c0, int c1, int c2, int c3) { \
    Fragments own = {{a0, a1, a2, a3}, {b0, b1}, {c0, c1, c2, c3}, is_unsigned}; \
    emulated_pause(AT_MMA, &own); \
    d0 = own.c[0], d1 = own.c[1], d2 = own.c[2], d3 = own.c[3]; \
  }
MMA(s8, false) MMA(u8, true)

inline void mma_sync_aligned_m16n8k16_row_col_f32_f16_f16_f32(
    float& d0, float& d1, float& d2, float& d3, int a0, int a1, int a2, int a3, int b0, int b1,
    float c0, float c1, float c2, float c3) {
  Float16Fragments own = {{a0, a1, a2, a3}, {b0, b1}, {c0, c1, c2, c3}};
  emulated_pause(AT_FLOAT16_MMA, &own);
  d0 = own.c[0], d1 = own.c[1], d2 = own.c[2], d3 = own.c[3];
}

#define LDMATRIX(layout, transposes) \
  inline void ldmatrix_sync_aligned_m8n8_##layout##_shared_b16(int& r0, int& r1, int& r2, int& r3, unsigned row, int shift) { \
    Matrices own = {(const int*)generic(row + shift), transposes}; \
    emulated_pause(AT_LDMATRIX, &own); \
    r0 = own.words[0], r1 = own.words[1], r2 = own.words[2], r3 = own.words[3]; \
  }
LDMATRIX(x4, false) LDMATRIX(x4_trans, true)

inline void cvt_rn_f16x2_f32(int& d, float a, float b) {
  _Float16 halves[] = {_Float16(b), _Float16(a)};
  __builtin_memcpy(&d, halves, sizeof d);
}
inline void cvt_pack_sat_u8_s32_b32(int& d, int a, int b, int c) {
  d = unsigned(c) << 16 | min(max(a, 0), 255) << 8 | min(max(b, 0), 255);
}
inline float flushed(float x) { return fabsf(x) < 0x1p-126f ? 0 * x : x; }
inline void ex2_approx_ftz_f32(float& d, float a) { d = flushed(__builtin_exp2f(a)); }
inline void rcp_approx_ftz_f32(float& d, float a) { d = flushed(1 / flushed(a)); }
inline void max_NaN_f32(float& d, float a, float b) { d = a != a || b != b ? CUDART_NAN_F : max(a, b); }
inline void min_NaN_f32(float& d, float a, float b) { d = a != a || b != b ? CUDART_NAN_F : min(a, b); }

inline void cp_async_ca_shared_global(unsigned to, const void* from, int size) { emulated_copy(generic(to), from, size); }
inline void cp_async_cg_shared_global(unsigned to, const void* from) { emulated_copy(generic(to), from, 16); }
inline void cp_async_commit_group() { emulated_commit(); }
inline void cp_async_wait_group(int pending) { emulated_wait(pending); }

template <int...> struct Indices {};
template <class... Types, int... I> void call(void (*kernel)(Types...), uint64_t* arguments, Indices<I...>) {
  kernel(*(Types*)(arguments + I)...);
}

template <class... Types> Kernel describe(void (*)(Types...), void (*thread)(uint64_t*)) {
  static const int sizes[] = {sizeof(Types)..., 0};
  return {thread, sizes, emulated_float_flags, dynamic_shared, 48 << 10};
}

template <class... Types> void call(void (*kernel)(Types...), uint64_t* arguments) {
  call(kernel, arguments, Indices<__integer_pack(int(sizeof...(Types)))...>());
}

#define EMULATE(name) \
  extern "C" { Kernel name##_emulated = describe(name, [](uint64_t* arguments) { call(name, arguments); }); }

"""Writes the instructions that TIR lacks, each as a call of a function in CUDA C."""

from __future__ import annotations

from collections.abc import Sequence

from ...compat import dtype_of, tir
from ...compat.gpu import KernelBuilder
from ...compat.tir import Expr

_INLINE = "static __device__ __forceinline__"
_WHOLE_WARP = 0xFFFFFFFF
_SIGN_BITS = 0x80808080 - 2**32  # of a word's four bytes

# TVM's analyzer would fail on the casts, wherever it can't tell that a position is not negative.
_UNSIGNED = f"""
{_INLINE} int relayq_div(unsigned a, unsigned b) {{ return a / b; }}
{_INLINE} int relayq_mod(unsigned a, unsigned b) {{ return a % b; }}
"""

_DP4A_UNSIGNED = f"""
{_INLINE} int relayq_dp4a_unsigned(int data, int weights, int total) {{
  asm("dp4a.u32.s32 %0, %1, %2, %0;" : "+r"(total) : "r"(data), "r"(weights));
  return total;
}}
"""

_FLOAT16 = f"""
{_INLINE} int relayq_float16_pair(float low, float high) {{
  int pair;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}}
{_INLINE} void relayq_mma_float16(float* upper, float* lower, int a0, int a1, int a2, int a3, int b0, int b1) {{
  asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
      "{{%0, %1, %2, %3}}, {{%4, %5, %6, %7}}, {{%8, %9}}, {{%0, %1, %2, %3}};"
      : "+f"(upper[0]), "+f"(upper[1]), "+f"(lower[0]), "+f"(lower[1])
      : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1));
}}
"""

# The last byte that `cvt.pack` is given becomes the lowest, and its third operand fills the high half.
_PACK_BYTES = f"""
{_INLINE} void relayq_pack_bytes(void* to, float a, float b, float c, float d, int flips) {{
  int first = __float2int_rz(a), second = __float2int_rz(b), third = __float2int_rz(c), fourth = __float2int_rz(d);
  int none = 0, high, word;
  asm("cvt.pack.sat.u8.s32.b32 %0, %1, %2, %3;" : "=r"(high) : "r"(fourth), "r"(third), "r"(none));
  asm("cvt.pack.sat.u8.s32.b32 %0, %1, %2, %3;" : "=r"(word) : "r"(second), "r"(first), "r"(high));
  *(int*)to = word ^ flips;
}}
"""

# Only whole vectors can pass by the first-level cache.
_COPY_ASYNC = f"""
template <int bytes> {_INLINE} void relayq_copy_async(void* to, const void* from) {{
  unsigned address = __cvta_generic_to_shared(to);
  if (bytes == 16) asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" :: "r"(address), "l"(from) : "memory");
  else asm volatile("cp.async.ca.shared.global [%0], [%1], %2;" :: "r"(address), "l"(from), "n"(bytes) : "memory");
}}
{_INLINE} void relayq_commit_copies() {{
  asm volatile("cp.async.commit_group;" ::: "memory");
}}
template <int pending> {_INLINE} void relayq_wait_for_copies() {{
  asm volatile("cp.async.wait_group %0;" :: "n"(pending) : "memory");
}}
"""

# The first-level caches don't see each other's writes. The counter wraps to 0, ready for the next kernel.
_BETWEEN_BLOCKS = f"""
{_INLINE} void relayq_publish(void* to, const void* from) {{ __stcg((int4*)to, *(const int4*)from); }}
{_INLINE} void relayq_collect(void* to, const void* from) {{ *(int4*)to = __ldcg((const int4*)from); }}
{_INLINE} int relayq_is_last(int* counter, unsigned count) {{
  int is_last = 0;
  __syncthreads();
  if (threadIdx.x == 0) {{
    __threadfence();
    is_last = atomicInc((unsigned*)counter, count - 1) == count - 1;
    __threadfence();
  }}
  return __syncthreads_or(is_last);
}}
"""


def _mma_definition(name: str, data_type: str) -> str:
    return f"""
{_INLINE} void {name}(int* upper, int* lower, int a0, int a1, int a2, int a3, int b0, int b1) {{
  asm("mma.sync.aligned.m16n8k32.row.col.s32.{data_type}.s8.s32 "
      "{{%0, %1, %2, %3}}, {{%4, %5, %6, %7}}, {{%8, %9}}, {{%0, %1, %2, %3}};"
      : "+r"(upper[0]), "+r"(upper[1]), "+r"(lower[0]), "+r"(lower[1])
      : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1));
}}
"""


def _load_matrices_definition(name: str, modifier: str) -> str:
    return f"""
template <int bytes> {_INLINE} void {name}(int* words, const int* row) {{
  unsigned address = __cvta_generic_to_shared(row);
  asm volatile("ldmatrix.sync.aligned.m8n8.x4{modifier}.shared.b16 {{%0, %1, %2, %3}}, [%4 + %5];"
      : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3]) : "r"(address), "n"(bytes) : "memory");
}}
"""


def _float_instruction(b: KernelBuilder, instruction: str, *operands: Expr) -> Expr:
    name, names = f"relayq_{instruction.replace('.', '_')}", "xy"[: len(operands)]
    parameters, inputs = (", ".join(map(form.format, names)) for form in ("float {}", '"f"({})'))
    places = ", ".join(f"%{n}" for n in range(len(operands) + 1))
    b.definitions.add(f"""
{_INLINE} float {name}({parameters}) {{
  float result;
  asm("{instruction} {places};" : "=f"(result) : {inputs});
  return result;
}}
""")
    return tir.tir.call_pure_extern("float32", name, *operands)


def _do(b: KernelBuilder, definition: str, name: str, *operands: Expr) -> None:
    b.definitions.add(definition)
    b.emit(tir.tir.Evaluate(tir.tir.call_extern("void", name, *operands)))


def libdevice(b: KernelBuilder, name: str, *operands: Expr) -> Expr:
    """Calls a float32 function by its name in libdevice, which fast math doesn't replace with an approximation."""
    b.definitions.add(f'extern "C" __device__ float __nv_{name}({", ".join(["float"] * len(operands))});\n')
    return tir.tir.call_pure_extern("float32", f"__nv_{name}", *operands)


def unsigned(b: KernelBuilder, op: str, x: Expr, divisor: Expr) -> Expr:
    """Returns the "div" or the "mod" of two int32s that are not negative."""
    b.definitions.add(_UNSIGNED)
    return tir.tir.call_pure_extern("int32", f"relayq_{op}", x, divisor)


def bits_of(x: Expr, mask: int) -> Expr:
    """Returns a float32 with only those of its bits."""
    bits = tir.tir.call_pure_extern("int32", "__float_as_int", x) & mask
    return tir.tir.call_pure_extern("float32", "__int_as_float", bits)


def quick_exp2(b: KernelBuilder, x: Expr) -> Expr:
    """Returns a power of two in one instruction, which may be two units off in its last place, and has no denormals."""
    return b.let(_float_instruction(b, "ex2.approx.ftz.f32", x))


def quick_reciprocal(b: KernelBuilder, x: Expr) -> Expr:
    """Takes one instruction, may be one unit off in its last place, and has no denormals."""
    return b.let(_float_instruction(b, "rcp.approx.ftz.f32", x))


def extreme(b: KernelBuilder, op: str, x: Expr, y: Expr) -> Expr:
    """Returns the "max" or "min" of two float32s, which is NaN if either is. It needs sm_80."""
    return _float_instruction(b, f"{op}.NaN.f32", x, y)


def pack_bytes(b: KernelBuilder, target: Expr, values: Sequence[Expr], is_signed: bool) -> None:
    """Truncates four float32s to bytes from 0 to 255, or 128 less if `is_signed`. They saturate, and a NaN is 0."""
    _do(b, _PACK_BYTES, "relayq_pack_bytes", target, *values, _SIGN_BITS if is_signed else 0)


def float16_pair(b: KernelBuilder, low: Expr, high: Expr) -> Expr:
    """Rounds two float32s to the halves of a word."""
    b.definitions.add(_FLOAT16)
    return tir.tir.call_pure_extern("int32", "relayq_float16_pair", low, high)


def mma_float16(b: KernelBuilder, upper: Expr, lower: Expr, left: Sequence[Expr], right: Sequence[Expr]) -> None:
    """Multiplies 16 rows by 8 columns by 16 float16s, into float32 accumulators that lie as those of `mma` do."""
    _do(b, _FLOAT16, "relayq_mma_float16", upper, lower, *left, *right)


def permute_bytes(b: KernelBuilder, low: Expr, high: Expr, picks: int) -> Expr:
    """Returns four of the eight bytes of two words. Each hexadecimal digit of `picks` chooses one."""
    return b.let(tir.tir.call_pure_extern("int32", "__byte_perm", low, high, picks))


def dp4a(b: KernelBuilder, total: Expr, data: Expr, weights: Expr, is_unsigned: bool = False) -> Expr:
    """Returns `total` plus a dot product of four bytes. The weights are signed, even if the data `is_unsigned`."""
    if not is_unsigned:
        return tir.tir.call_pure_extern("int32", "__dp4a", data, weights, total)
    b.definitions.add(_DP4A_UNSIGNED)
    return tir.tir.call_pure_extern("int32", "relayq_dp4a_unsigned", data, weights, total)


def mma(
    b: KernelBuilder, upper: Expr, lower: Expr, data: Sequence[Expr], weights: Sequence[Expr], is_unsigned: bool
) -> None:
    """Multiplies 16 rows by 8 channels by 32 bytes. The weights are signed, even if the data `is_unsigned`.

    `upper` and `lower` point to a lane's two accumulators in each half of the rows.
    """
    name, data_type = ("relayq_mma_unsigned", "u8") if is_unsigned else ("relayq_mma", "s8")
    _do(b, _mma_definition(name, data_type), name, upper, lower, *data, *weights)


def load_matrices(b: KernelBuilder, words: Expr, row: Expr, shift: int = 0, transposes: bool = False) -> None:
    """Lane `8 * m + g` points to four words of shared memory. Lane `4 * g + t` gets word `t` of them as `words[m]`.

    The words lie `shift` after `row`, which costs no instruction. Each matrix of 16-bit elements may be transposed.
    """
    name, modifier = ("relayq_load_transposed", ".trans") if transposes else ("relayq_load_matrices", "")
    _do(b, _load_matrices_definition(name, modifier), f"{name}<{4 * shift}>", words, row)


def copy_async(b: KernelBuilder, shared: Expr, source: Expr, size: int) -> None:
    """Starts a copy of 4, 8 or 16 bytes from global to shared memory."""
    _do(b, _COPY_ASYNC, f"relayq_copy_async<{size}>", shared, source)


def commit_copies(b: KernelBuilder) -> None:
    """Makes a group of this thread's copies since the last."""
    _do(b, _COPY_ASYNC, "relayq_commit_copies")


def wait_for_copies(b: KernelBuilder, pending: int) -> None:
    """Waits for all of this thread's groups of copies but the last `pending`."""
    _do(b, _COPY_ASYNC, f"relayq_wait_for_copies<{pending}>")


def publish(b: KernelBuilder, target: Expr, registers: Expr) -> None:
    """Stores 16 bytes, for the block that `is_last` to `collect`."""
    _do(b, _BETWEEN_BLOCKS, "relayq_publish", target, registers)


def collect(b: KernelBuilder, registers: Expr, source: Expr) -> None:
    """Loads 16 bytes that another block has published."""
    _do(b, _BETWEEN_BLOCKS, "relayq_collect", registers, source)


def is_last(b: KernelBuilder, counter: Expr, count: Expr) -> Expr:
    """Returns nonzero in the last of `count` blocks to get here. All of a block's threads must get here."""
    b.definitions.add(_BETWEEN_BLOCKS)
    return b.let(tir.tir.call_extern("int32", "relayq_is_last", counter, count))


def _shuffled(b: KernelBuilder, name: str, value: Expr, *operands: int) -> Expr:
    return b.let(tir.tir.call_extern(dtype_of(value), name, tir.constant(_WHOLE_WARP, "uint32"), value, *operands))


def from_partner(b: KernelBuilder, value: Expr, flip: int) -> Expr:
    """Returns the value of the lane whose number differs in the bits of `flip`. The whole warp must get here."""
    return _shuffled(b, "__shfl_xor_sync", value, flip)


def from_lane(b: KernelBuilder, value: Expr, lane: int, subwarp: int) -> Expr:
    """Returns the value of one lane in each sub-warp of `subwarp` lanes. The whole warp must get here."""
    return _shuffled(b, "__shfl_sync", value, lane, subwarp)


def subwarp_sum(b: KernelBuilder, value: Expr, subwarp: int, stride: int = 1) -> Expr:
    """Returns, in each lane, the sum over the lanes of its sub-warp that are a multiple of `stride` away."""
    for level in range(stride.bit_length() - 1, subwarp.bit_length() - 1):
        value = b.let(value + from_partner(b, value, 1 << level))
    return value


def sums_by_lane(b: KernelBuilder, values: Sequence[Expr], lane: Expr) -> Expr:
    """Sums each of `values` over as many neighbouring lanes, and returns the n-th sum in the n-th of them.

    Partners trade the halves that they won't keep, which takes fewer shuffles than summing all in each.
    """
    flip = 1
    while len(values) > 1:
        is_first, pairs = (lane & flip) < 1, zip(values[::2], values[1::2], strict=True)
        trades = [(tir.tir.Select(is_first, x, y), tir.tir.Select(is_first, y, x)) for x, y in pairs]
        values, flip = [b.let(kept + from_partner(b, given, flip)) for kept, given in trades], 2 * flip
    return values[0]


def fma(b: KernelBuilder, x: Expr, y: Expr, z: Expr) -> Expr:
    """Returns `x * y + z` of float32s, with one rounding."""
    return libdevice(b, "fmaf", x, y, z)

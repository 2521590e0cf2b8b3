"""The arena and the block of constants."""

import ctypes
import itertools
import mmap
import multiprocessing

import numpy as np
import pytest

from relayq import compat
from relayq.compiler.schedule.memory import pack_constants, plan_arena
from relayq.compiler.views import Storage
from relayq.ir import Symbol, dims, ops
from relayq.runtime.memory import ALIGNMENT, aligned_zeros
from relayq.runtime.threads import call_with_threads
from tests import nets
from tests.kernel_cases import case

pytestmark = pytest.mark.relax_is_enough

SLACK = 64  # what kernels may read past a tensor


def random_uses(seed):
    rng = np.random.default_rng(seed)
    storages = [Storage(int(rng.choice([1, 63, 64, 65, 128, rng.integers(1, 5000)]))) for _ in range(20)]
    return [[storages[n % 20] for n in step + rng.integers(0, 6, 3)] for step in range(rng.integers(1, 25))]


def test_a_slot_fits_its_largest_tensor_where_the_usual_size_leaves_them_empty():
    frames = (Symbol("samples") - 400) // 320 + 1
    for widths in itertools.permutations([4, 3072, 768]):
        size, _ = plan_arena([[Storage(frames * width)] for width in widths])
        assert dims.estimate(size, 32_400) >= 101 * 3072


def test_tensors_that_live_together_never_share_a_byte():
    for seed in range(300):
        uses = random_uses(seed)
        size, offsets = plan_arena(uses)
        assert all(offset % ALIGNMENT == 0 and offset + x.size + SLACK <= size for x, offset in offsets.items()), seed
        for step in range(len(uses)):
            live = {*itertools.chain(*uses[: step + 1])} & {*itertools.chain(*uses[step:])}
            spans = sorted((offsets[x], offsets[x] + x.size) for x in live)
            assert all(end <= start for (_, end), (start, _) in itertools.pairwise(spans)), seed


def test_a_chain_needs_room_for_two_tensors():
    chain = [Storage(640) for _ in range(9)]
    assert plan_arena(list(itertools.pairwise(chain)))[0] == 2 * 640 + SLACK


def test_a_small_tensor_takes_a_gap_that_just_fits():
    large, kept, small, other = map(Storage, (256, 192, 128, 128))
    size, offsets = plan_arena([[large, kept], [kept, small, other]])
    assert (size, {offsets[small], offsets[other]}) == (256 + 192 + SLACK, {0, 128})


def test_arguments_and_constants_take_no_room():
    assert plan_arena([[Storage(999, argument=0), Storage(999, np.zeros(999, "int8"))]]) == (SLACK, {})


def test_each_constant_is_packed_once_and_aligned():
    arrays = [np.arange(5, dtype="int8"), np.arange(12.0).reshape(3, 4).T, np.array(7, "int32")]
    storages = [Storage(array.nbytes, array) for array in arrays]
    block, offsets = pack_constants([*storages, Storage(100), storages[0]])
    assert list(offsets.values()) == [0, 64, 192]
    assert block.size == 256 + SLACK
    for array, offset in zip(arrays, offsets.values(), strict=True):
        assert block[offset : offset + array.nbytes].tobytes() == array.tobytes()


@pytest.mark.parametrize("size", [1, 1000, 3 << 20])
def test_blocks_are_aligned_and_zero(size):
    np.full(size + 128, 255, "uint8")  # leaves dirty memory for the allocator to hand out
    block = aligned_zeros(size)
    assert (block.size, block.ctypes.data % ALIGNMENT, block.any()) == (size, 0, False)


@pytest.mark.parametrize("name", ["fused epilogues", "run-time ranges"])
def test_kernels_read_nothing_stale_and_stay_inside_the_arena(name):
    mod, feed, expected = case(name)
    program = nets.built(mod, threads=1)._whole.program
    tensors = [aligned_zeros(x.nbytes).view(x.dtype).reshape(x.shape) for x in (*feed.values(), *expected)]
    tensors[0][:] = feed["x"]
    guarded = aligned_zeros(program.arena_size + 2 * 4096)
    guarded[:] = 255  # NaN, as floats
    blocks = [
        *tensors,
        *[aligned_zeros(8).view("int64")] * bool(program.checks),
        program.constants,
        guarded[4096:-4096],
    ]
    program.module["run"](*map(compat.tensor_view, blocks), 0, len(program.steps))
    nets.assert_same(expected, tensors[1:])
    assert guarded[:4096].min() == guarded[-4096:].min() == 255


def before_a_guard_page(array):
    """A copy that ends where readable memory does."""
    pages = np.frombuffer(mmap.mmap(-1, 2 * mmap.PAGESIZE), "uint8")
    assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(pages.ctypes.data + mmap.PAGESIZE), mmap.PAGESIZE, 0) == 0
    copy = pages[mmap.PAGESIZE - array.nbytes : mmap.PAGESIZE].view(array.dtype).reshape(array.shape)
    copy[:] = array
    return copy


@pytest.mark.parametrize("target", ["llvm", "llvm -mcpu=generic"])
def test_kernels_stay_inside_the_callers_tensors(target):
    """TVM's executors leave no slack after them."""
    net = nets.Net()
    mod = net.module(ops.dense(net.input(64, 5, dtype="int8"), ops.const(np.ones((3, 5)), "int8"), "int32"))
    program = nets.built(mod, target, threads=1)._whole.program

    def run():
        tensors = [before_a_guard_page(x) for x in (np.ones((64, 5), "int8"), np.zeros((64, 3), "int32"))]
        blocks = map(compat.tensor_view, [*tensors, program.constants, aligned_zeros(program.arena_size)])
        call_with_threads(1, lambda: program.module["run"](*blocks, 0, len(program.steps)))
        assert (tensors[1] == 5).all()

    (child := multiprocessing.get_context("fork").Process(target=run, daemon=True)).start()
    child.join(60)
    assert child.exitcode == 0

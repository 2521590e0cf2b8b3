"""The order in which a thread takes tasks, given what the others have claimed."""

import numpy as np
import pytest

from relayq import compat
from relayq.compat import tir
from relayq.compiler.codegen import stealing
from relayq.compiler.cpu.machine import describe
from relayq.runtime.memory import aligned_zeros

TASKS = 9
STATES = {".": 0, "o": stealing._OFFERED, "x": stealing._CLAIMED}


@pytest.fixture(scope="module")
def take():
    b = tir.Builder()
    claims, turns = (b.tensor_argument(name, [TASKS], "uint8") for name in ("claims", "turns"))
    thread = stealing.Thread(b, b.scalar_argument("start"), b.scalar_argument("end"), tir.index(TASKS), claims, 1)
    b.store(count := b.local("uint8", 1), 0, tir.constant(0, "uint8"))
    with thread.tasks() as task:
        b.store(count, 0, tir.load(count, 0) + tir.constant(1, "uint8"))
        b.store(turns, task, tir.load(count, 0))
    module = tir.compile_functions({"take": b.entry()}, {}, {}, describe().target)

    def run(before, start, end):
        claims, turns = aligned_zeros(TASKS), aligned_zeros(TASKS)
        claims[:] = [STATES[letter] for letter in before]
        module["take"](*map(compat.tensor_view, (claims, turns)), start, end)
        return [task for task in np.argsort(turns) if turns[task]]

    return run


@pytest.mark.parametrize(
    ("before", "own", "taken"),
    [
        pytest.param(".........", (0, 9), [0, 1, 2, 3, 4, 5, 6, 7, 8], id="alone"),
        pytest.param("x.o......", (3, 6), [3, 4, 5, 2, 1], id="slow neighbour"),
        pytest.param("xxx......", (3, 6), [3, 4, 5], id="neighbour is done"),
        pytest.param(".........", (3, 6), [3, 4, 5], id="neighbour has not begun"),
        pytest.param("......x.o", (0, 3), [0, 1, 2, 8, 7], id="the first helps the last"),
        pytest.param("x.o..xxxx", (3, 7), [3, 4], id="its own were stolen"),
        pytest.param("x.o......", (3, 4), [3, 2, 1], id="one task of its own"),
    ],
)
def test_a_thread_takes_its_own_tasks_and_then_its_neighbours(take, before, own, taken):
    assert take(before, *own) == taken

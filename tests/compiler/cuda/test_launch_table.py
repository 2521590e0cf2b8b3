"""The function that lists a decoder's launches. It runs on the host, and so on either TVM with no GPU."""

import numpy as np

from relayq.compat import tir
from relayq.compiler.cuda import compiler, machine
from relayq.dialects.dynamic_ops import with_shape_ops
from relayq.formats.quantized import read_lowered
from relayq.runtime.program import LAUNCH_TABLE
from tests import decoders


def test_a_capacity_spares_the_copies_and_a_token_changes_few_launches(monkeypatch):
    monkeypatch.setattr(compiler, "require_compiler", lambda: None)
    graph = with_shape_ops(read_lowered(decoders.decoder(), None))
    entry, code = compiler.write_graph(graph, machine.describe({"arch": "sm_80"}), "x", serves_sessions=True)
    fill = tir.compile_functions(code.entries, {}, {}, code.host, code.device)[LAUNCH_TABLE]
    addresses, caches = np.arange(1, len(entry.inputs) + len(entry.outputs) + 3) << 32, len(decoders.CACHE)

    def launches(seen, capacity):
        values = [*addresses, 0, *[capacity] * caches, 1, 1, *[1, decoders.SHARED, seen, 16] * caches]
        fill((given := np.array(values)).ctypes.data, 0, 0)
        table, given = np.zeros(given[:2], "int64"), np.array(values)
        fill(given.ctypes.data, table.ctypes.data, table.size)
        return table[table[:, 0] > 0]

    first, second = launches(17, 256), launches(200, 256)
    assert len(launches(17, 0)) == len(first) + caches
    assert addresses[0] in first[0]
    assert 0 < (first != second).any(1).sum() < len(first) / 3

"""Records kernel launches as CUDA graphs, and changes their arguments in place."""

from __future__ import annotations

import contextlib
import ctypes
import os
import weakref
from collections.abc import Callable
from ctypes import byref, c_size_t, c_uint, c_void_p

import numpy as np

from .cuda_driver import call, created, current_stream, driver, on_stream

_NON_BLOCKING = 1
# Python may collect a tensor during a capture, and the other modes forbid freeing it.
_RELAXED_CAPTURE = 2


class _KernelParams(ctypes.Structure):
    """CUDA_KERNEL_NODE_PARAMS_v1, which the driver's functions with no version in their names take."""

    _fields_ = (
        ("function", c_void_p),
        ("grid", c_uint * 3),
        ("block", c_uint * 3),
        ("shared_bytes", c_uint),
        ("arguments", c_void_p),
        ("extra", c_void_p),
    )


class CudaGraph:
    """Records the launches that `launch` makes on the current GPU, without running them."""

    def __init__(self, number: int, launch: Callable[[], object]) -> None:
        with contextlib.ExitStack() as stack:
            stream, self._graph = created("cuStreamCreate", _NON_BLOCKING), c_void_p()
            stack.callback(call, "cuStreamDestroy_v2", stream)
            stack.enter_context(on_stream(number, stream))
            call("cuStreamBeginCapture_v2", stream, _RELAXED_CAPTURE)
            try:
                launch()
            finally:
                call("cuStreamEndCapture", stream, byref(self._graph))
                weakref.finalize(self, driver().cuGraphDestroy, self._graph).atexit = False
        self._handle = created("cuGraphInstantiateWithFlags", self._graph, ctypes.c_ulonglong(0))
        weakref.finalize(self, driver().cuGraphExecDestroy, self._handle).atexit = False

    def launch(self) -> None:
        call("cuGraphLaunch", self._handle, current_stream())

    def nodes(self) -> list[c_void_p]:
        """Return them in the order of their launches. The driver promises that only of the edges."""
        call("cuGraphGetNodes", self._graph, None, byref(count := c_size_t()))
        nodes, earlier, later = ((c_void_p * (count.value - fewer))() for fewer in (0, 1, 1))
        call("cuGraphGetNodes", self._graph, nodes, byref(count))
        if later:
            call("cuGraphGetEdges", self._graph, earlier, later, byref(c_size_t(len(later))))
        following, chain = dict(zip(earlier, later, strict=True)), list(set(nodes) - set(later))
        while chain[-1] in following:
            chain.append(following[chain[-1]])
        return list(map(c_void_p, chain))

    def parameters(self, node: c_void_p) -> _KernelParams:
        call("cuGraphKernelNodeGetParams", node, byref(parameters := _KernelParams()))
        return parameters

    def set_parameters(self, node: c_void_p, parameters: _KernelParams) -> None:
        call("cuGraphExecKernelNodeSetParams", self._handle, node, byref(parameters))


class AdjustableGraph:
    """Serves every run that launches the same kernels. A table has a row of int64s for each: blocks, then arguments."""

    def __init__(self, graph: CudaGraph, table: np.ndarray) -> None:
        """`table` must be that of the launches that `graph` recorded."""
        self._graph, self._table = graph, table.copy()
        self._nodes = [(node, graph.parameters(node)) for node in graph.nodes()]
        # The driver takes each argument's address. That of an int64 is also that of its low 32 bits.
        self._addresses = self._table.ctypes.data + 8 * np.arange(table.size, dtype="uint64").reshape(table.shape)
        for (_, parameters), row in zip(self._nodes, self._addresses, strict=True):
            parameters.arguments = row[1:].ctypes.data

    def launch(self, table: np.ndarray) -> None:
        for row in np.flatnonzero((table != self._table).any(1)).tolist():
            node, parameters = self._nodes[row]
            self._table[row], parameters.grid[0] = table[row], table[row, 0]
            self._graph.set_parameters(node, parameters)
        self._graph.launch()


class Recorder:
    """Records graphs on one GPU until that first fails.

    A thread that synchronizes the whole device during a capture spoils it, and gets an error itself.
    """

    def __init__(self, number: int) -> None:
        self._number, self._is_on = number, os.environ.get("RELAYQ_CUDA_GRAPHS") != "0"

    def record(self, launch: Callable[[], object]) -> CudaGraph | None:
        """With None, the caller must launch kernel by kernel, which raises again if the fault was in a launch."""
        try:
            return CudaGraph(self._number, launch) if self._is_on else None
        except RuntimeError:
            self._is_on = False
            return None

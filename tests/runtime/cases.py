"""Modules that are run both here and remotely."""

import numpy as np

from relayq.ir import ops
from tests import nets


def with_bools():
    """A module, a feed, and its results."""
    net = nets.Net()
    x, keep, flag = net.input(4), net.input(4, dtype="bool"), net.input(dtype="bool")
    both = ops.binary(ops.LogicalAnd, ops.binary(ops.Greater, x, 0), keep)
    mod = net.module(both, ops.make("where", keep, x, ops.add(x, x)), ops.make("logical_not", flag), keep)
    feed = {"x": np.float32([1, -1, 2, -2]), "y": np.array([True, True, False, False]), "z": np.array(False)}
    return mod, feed, [np.array([True, False, False, False]), np.float32([1, -1, 4, -4]), np.array(True), feed["y"]]

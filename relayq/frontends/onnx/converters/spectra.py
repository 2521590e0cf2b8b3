"""Converts Fourier transforms to products with their basis."""

from __future__ import annotations

import numpy as np

from ....dialects.tensor import Tensor, of, tensor
from ....ir import Array, ops
from ..registry import OnnxCall, Runs, converts

_LONGEST = 4096


def _basis(length: int, samples: int, bins: int, is_inverse: bool = False) -> Array:
    """Return the complex (sample, bin) matrix."""
    if length > _LONGEST:
        raise ValueError(f"relayq transforms at most {_LONGEST} samples at a time")
    angles = 2 * np.pi / length * (np.outer(np.arange(samples), np.arange(bins)) % length)
    return np.exp(1j * angles) / length if is_inverse else np.exp(-1j * angles)


def _as_real(basis: Array, parts: int) -> Array:
    """Return the basis with axes (sample, part, bin, part), for real samples if `parts` is 1."""
    turned = np.stack([basis, 1j * basis][:parts], 1)
    return np.stack([turned.real, turned.imag], -1)


@converts("DFT", Runs.INT8)
def _dft(call: OnnxCall) -> Tensor:
    is_inverse, is_one_sided, given = call.get("inverse", 0), call.get("onesided", 0), call.optional(1)
    [axis] = [call.get("axis", 1)] if call.opset < 20 else call.integers("axes", 2) or [-2]
    x = call[0].move_axis(axis, -2)
    to_real, held, parts = is_inverse and is_one_sided, x.fixed(-2), x.fixed(-1)
    length = (2 * (held - 1) if to_real else held) if given is None else given.value.item()
    samples = min(held, length // 2 + 1 if to_real else length)
    bins = length // 2 + 1 if is_one_sided and not to_real else length
    basis = _basis(length, samples, bins, is_inverse)
    if to_real:
        # Each bin but the first and Nyquist's also stands for its mirror image.
        basis *= np.where(2 * np.arange(samples) % length, 2, 1)[:, None]
    matrix = _as_real(basis, parts)[..., : 1 if to_real else 2]
    flat = x.slice(-2, 0, samples).reshape(*x.shape[:-2], samples * parts)
    product = flat.matmul(tensor(matrix.reshape(samples * parts, -1), x.dtype), call.name)
    return product.reshape(*x.shape[:-2], *matrix.shape[2:]).move_axis(-2, axis)


@converts("STFT", Runs.INT8)
def _stft(call: OnnxCall) -> Tensor:
    x, hop, window, given = call[0], call[1].value.item(), call.optional(2), call.optional(3)
    x = x.unsqueeze(-1) if x.rank == 2 else x
    length = call[2].fixed(0) if given is None else given.value.item()
    bins = length // 2 + 1 if call.get("onesided", 1) else length
    matrix = _as_real(_basis(length, length, bins), x.fixed(-1)).reshape(length, -1, 2 * bins)
    weights = tensor(matrix.transpose(2, 1, 0), x.dtype) * (1 if window is None else window)
    frames = of(ops.conv(x.swapped().node, weights.node, [hop]).named(call.name)).swapped()
    return frames.reshape(*frames.shape[:2], bins, 2)

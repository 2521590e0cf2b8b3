"""Turns the tensors that people have into NumPy arrays."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence

import numpy as np

from ..aliases import Untyped
from ..compat import Tensor, cuda_driver, tensor_view
from ..errors import QuantizationError, suggestion
from ..ir import Array, Node

_DLPACK_CUDA, _DLPACK_DEFAULT_STREAM = 2, 1
_DTYPES = {name: np.dtype(name) for name in ("float32", "float16", "int64", "int32", "uint8", "int8", "bool")}


def to_numpy(value: Untyped, description: str) -> Array:
    """Convert a NumPy, TVM, PyTorch, TensorFlow, JAX or MXNet tensor, or nested lists of numbers, to an array."""
    if hasattr(value, "detach") and hasattr(value, "cpu"):
        value = value.detach().cpu()
    for method in ("numpy", "asnumpy"):
        if hasattr(value, method):
            value = getattr(value, method)()
            break
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise QuantizationError(f"{description} is not an array: {error}") from None
    if array.dtype.kind in "OSUc":
        raise QuantizationError(f"{description} must be an array of real numbers, but it is a {type(value).__name__}.")
    return array


def to_input_dtype(array: Array, variable: Node, description: str) -> Array:
    """Convert to an input's dtype, unless that would change an integer input's values."""
    if array.dtype == variable.dtype:
        return array
    with np.errstate(all="ignore"):
        converted = array.astype(variable.dtype)
    if not variable.is_float and not np.array_equal(converted, array):
        raise QuantizationError(f"{description} has {array.dtype} values that the model's {variable.dtype} can't hold.")
    return converted


def is_on_gpu(value: Untyped) -> bool:
    return hasattr(value, "__dlpack_device__") and int(value.__dlpack_device__()[0]) == _DLPACK_CUDA


def shared_from_gpu(value: Untyped, variable: Node, description: str) -> Tensor:
    """Return a TVM tensor on the same memory. Its owner makes the run's stream wait for pending writes."""
    value = value.detach() if hasattr(value, "detach") else value
    try:
        with cuda_driver.on_gpu(value.__dlpack_device__()[1]):
            capsule = value.__dlpack__(stream=cuda_driver.current_stream().value or _DLPACK_DEFAULT_STREAM)
        shared = tensor_view(value, capsule)
    except (RuntimeError, ValueError, BufferError):
        raise QuantizationError(
            f"{description} is on the GPU, so it must be contiguous and aligned. Clone it."
        ) from None
    if str(shared.dtype) != variable.dtype:
        raise QuantizationError(f"{description} must be {variable.dtype}. Convert it.")
    return shared


def on_host(tensor: Tensor) -> Array:
    """Return an array as it is, or copy a tensor from `shared_from_gpu` once its stream has finished."""
    if isinstance(tensor, np.ndarray):
        return tensor
    with cuda_driver.on_gpu(tensor.__dlpack_device__()[1]):
        cuda_driver.wait_for(cuda_driver.current_stream())
        return tensor.numpy()


def fits(shape: tuple[int, ...], variable: Node) -> bool:
    pairs = zip(shape, variable.shape, strict=False)
    return len(shape) == variable.rank and all(size == dim or not isinstance(dim, int) for size, dim in pairs)


class ExactFeeds:
    """Recognizes a feed that needs no conversion. A model has just emptied the caches, so each spared step counts."""

    def __init__(self, inputs: Sequence[Node]) -> None:
        self._ports = [
            (x.name, _DTYPES.get(x.dtype), x.rank, [pair for pair in enumerate(x.shape) if isinstance(pair[1], int)])
            for x in inputs
        ]

    def arrays(self, feed: object) -> list[Array] | None:
        """Return the value of each input, if `feed` is a dict of just those, as arrays of their dtypes and shapes."""
        if type(feed) is not dict or len(feed) != len(self._ports):
            return None
        arrays = []
        for name, dtype, rank, fixed in self._ports:
            if type(value := feed.get(name)) is not np.ndarray or dtype is None or value.dtype != dtype:
                return None
            if len(shape := value.shape) != rank:
                return None
            for axis, size in fixed:
                if shape[axis] != size:
                    return None
            arrays.append(value)
        return arrays


def _are_alike(a: Untyped, b: Untyped) -> bool:
    """Return whether both are batches of the same kind of sample, so that neither is the other's labels."""
    first, second = np.shape(a), np.shape(b)
    return tuple(first[len(first) > 1 :]) == tuple(second[len(second) > 1 :]) and len(first) == len(second)


def refuse_defaults(given: Collection[str], defaults: Collection[str], description: str) -> None:
    if fixed := [name for name in defaults if name in given]:
        raise QuantizationError(
            f"{description} gives {fixed[0]!r}, but the model was imported with that input fixed at its default value. "
            "Leave it out, or name it in `from_onnx`'s `shape` (or in --shape), so that it stays an input."
        )


def by_input(
    sample: Untyped, inputs: Sequence[Node], description: str, defaults: Collection[str] = ()
) -> list[Untyped]:
    """Return one value for each input. Labels beside them, as further keys or as a tuple's last field, are ignored.

    `defaults` names the inputs that the importer fixed at their default values. A value for one is refused.
    """
    names = [variable.name for variable in inputs]
    if isinstance(sample, Mapping):
        refuse_defaults(sample, defaults, description)
        for name in names:
            if name not in sample:
                hint = suggestion(name, (str(key) for key in sample if key not in names)).replace(
                    "Did you mean", "Is it"
                )
                raise QuantizationError(
                    f"{description} lacks the input {name!r}; it has {', '.join(map(repr, sample)) or 'nothing'}."
                    f"{hint} "
                    f"The model takes: {', '.join(names[:8])}{', ...' * (len(names) > 8)}. Weights belong in `params`."
                )
        return [sample[name] for name in names]
    is_record = isinstance(sample, tuple | list) and any(
        hasattr(field, "shape") or isinstance(field, Mapping) for field in sample
    )
    fields = list(sample) if is_record else [sample]
    if isinstance(fields[0], Mapping):
        return by_input(fields[0], inputs, description, defaults)
    has_label = len(fields) == len(names) + 1 and not _are_alike(fields[-1], fields[0])
    if len(fields) - has_label != len(names):
        raise QuantizationError(
            f"{description} has {len(fields)} arrays, but the model takes {len(names)}: {', '.join(names[:8])}. "
            "Give each sample as a dict of them."
        )
    return fields[: len(names)]


def wrong_shape(array: Untyped, variable: Node, description: str) -> QuantizationError:
    shape = tuple(array.shape)
    is_permuted = (
        variable.is_static and sorted(shape[-3:]) == sorted(variable.dims[-3:]) and shape[-3:] != variable.dims[-3:]
    )
    advice = "Transpose it to the model's layout." if is_permuted else "Resize it, or import the model with its shape."
    return QuantizationError(f"{description} has shape {shape}, but the model takes {variable.shape}. {advice}")

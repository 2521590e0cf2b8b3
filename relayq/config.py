"""The options, and the scopes that hold them. docs/options.md describes each."""

from __future__ import annotations

import contextvars
import math
import numbers
from collections.abc import Callable, Iterable
from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np

from .errors import QuantizationError, suggestion

CHOICES = {
    "dtype_input": ("int8", "uint8", "int16", "int32"),
    "dtype_weight": ("int8", "int16", "int32"),
    "dtype_activation": ("int16", "int32", "int64"),
    "calibrate_mode": ("minmax", "percentile", "kl_divergence", "mse", "output_error", "global_scale"),
    "weight_scale": ("channel", "max", "power2"),
    "weight_rounding": ("compensated", "nearest"),
    "rounding": ("UPWARD", "TONEAREST"),
    "partition_conversions": ("disabled", "enabled", "fully_integral"),
}
_BOUNDS = {
    "nbit_input": (2, 16),
    "nbit_weight": (2, 16),
    "nbit_activation": (8, 64),
    "skip_k_conv": (0, math.inf),
    "calibrate_chunk_by": (-1, math.inf),
    "global_scale": (1e-30, 1e30),
    "percentile": (50, 100),
}


@dataclass(frozen=True)
class QConfig:
    """A set of options. Use it in a `with` statement; scopes nest, and each thread has its own."""

    nbit_input: int = 8
    nbit_weight: int = 8
    nbit_activation: int = 32
    dtype_input: str = "int8"
    dtype_weight: str = "int8"
    dtype_activation: str = "int32"

    calibrate_mode: str = "minmax"
    global_scale: float = 8.0
    percentile: float = 99.999
    calibrate_chunk_by: int = -1
    weight_scale: str = "channel"
    weight_rounding: str = "compensated"
    bias_correction: bool = True
    equalize: bool = True
    token_ranges: bool = True

    skip_layers: tuple[str, ...] = ()
    skip_ops: tuple[str, ...] = ()
    skip_conv_layers: tuple[int, ...] = ()
    skip_k_conv: int = 0
    skip_dense_layer: bool = False
    debug_enabled_ops: tuple[str, ...] | None = None
    quantize_attention: bool = False

    min_sqnr: float | None = None
    metric: Callable[[Any], float] | None = None
    min_metric: float | None = None

    integer_only: bool = False
    round_for_shift: bool = True
    rounding: str = "UPWARD"
    store_lowbit_output: bool = False
    partition_conversions: str = "disabled"
    do_simulation: bool = False

    def __enter__(self) -> QConfig:
        _scopes.set((*_scopes.get(), self))
        return self

    def __exit__(self, *exception: object) -> None:
        _scopes.set(_scopes.get()[:-1])


_scopes: contextvars.ContextVar[tuple[QConfig, ...]] = contextvars.ContextVar("qconfig", default=(QConfig(),))
OPTION_TYPES = {field.name: str(field.type) for field in fields(QConfig)}


def _scalar(name: str, value: Any, kind: str) -> Any:
    is_flag = isinstance(value, bool | np.bool_)
    if kind == "bool" and (is_flag or (isinstance(value, int) and value in (0, 1))):
        return bool(value)
    if kind == "int" and isinstance(value, numbers.Integral) and not is_flag:
        return int(value)
    if kind == "float" and isinstance(value, numbers.Real) and not is_flag and not math.isnan(value):
        return float(value)
    if (kind == "str" and isinstance(value, str)) or (kind.startswith("Callable") and callable(value)):
        return value
    wanted = {"bool": "True or False", "int": "whole numbers", "float": "a number", "str": "text"}
    raise QuantizationError(f"Option {name} takes {wanted.get(kind, 'a function')}, but got {value!r}.")


def _checked(name: str, value: Any) -> Any:
    if name not in OPTION_TYPES:
        raise QuantizationError(f"There is no option {name!r}.{suggestion(name, OPTION_TYPES)}")
    kind = OPTION_TYPES[name].removesuffix(" | None")
    if value is None and (kind != OPTION_TYPES[name] or kind.startswith("tuple")):
        return getattr(QConfig, name)
    if kind.startswith("tuple"):
        items = value if isinstance(value, Iterable) and not isinstance(value, str) else [value]
        return tuple(_scalar(name, item, "int" if "int" in kind else "str") for item in items)
    value = _scalar(name, value, kind)
    if name in CHOICES and value not in CHOICES[name]:
        choices = ", ".join(CHOICES[name])
        raise QuantizationError(
            f"Option {name} can't be {value!r}; it takes {choices}.{suggestion(value, CHOICES[name])}"
        )
    low, high = _BOUNDS.get(name, (value, value))
    if name in _BOUNDS and not low <= value <= high:
        raise QuantizationError(f"Option {name} must be between {low} and {high}, but it is {value}.")
    return value


def _check_together(config: QConfig) -> None:
    for kind in ("input", "weight", "activation"):
        bits, dtype = getattr(config, f"nbit_{kind}"), getattr(config, f"dtype_{kind}")
        if bits > np.iinfo(dtype).bits:
            raise QuantizationError(
                f"nbit_{kind}={bits} doesn't fit dtype_{kind}={dtype!r}. Give a wider dtype_{kind}."
            )
    if (config.metric is None) != (config.min_metric is None):
        raise QuantizationError("Give `metric` and `min_metric` together: a function of a Model, and its floor.")
    if config.do_simulation and config.partition_conversions != "disabled":
        raise QuantizationError("A simulated model has no conversions. Drop do_simulation or partition_conversions.")
    if is_integer_only(config) and (config.min_sqnr is not None or config.metric):
        raise QuantizationError("min_sqnr and metric return layers to float, which an integer-only model can't have.")


def qconfig(**options: Any) -> QConfig:
    """The options for `quantize` inside a `with` block. Those that aren't given take their defaults."""
    checked = {name: _checked(name, value) for name, value in options.items()}
    if "global_scale" in checked:
        # As in relay.quantize, where that is the default mode.
        checked.setdefault("calibrate_mode", "global_scale")
    config = replace(QConfig(), **checked)
    _check_together(config)
    return config


def current_qconfig() -> QConfig:
    """The innermost scope of this thread, or the defaults."""
    return _scopes.get()[-1]


def is_in_scope() -> bool:
    return len(_scopes.get()) > 1


def is_integer_only(config: QConfig) -> bool:
    return config.integer_only or config.partition_conversions == "fully_integral"


def uses_fixed_point(config: QConfig) -> bool:
    """Only fixed point has shifts, so asking for another rounding of them selects it."""
    return is_integer_only(config) or not config.round_for_shift or config.rounding != "UPWARD"

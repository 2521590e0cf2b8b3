"""Defines the options, and the scopes that hold them. docs/options.md describes each."""

from __future__ import annotations

import contextvars
import fnmatch
import functools
import math
import numbers
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, fields, replace

import numpy as np

from .aliases import Untyped
from .errors import QuantizationError, suggestion

CHOICES: dict[str, tuple[str | int, ...]] = {
    "dtype_input": ("int8", "uint8", "int16", "int32"),
    "dtype_weight": ("int8", "int16", "int32"),
    "dtype_activation": ("int16", "int32", "int64"),
    "calibrate_mode": ("minmax", "percentile", "kl_divergence", "mse", "output_error", "global_scale"),
    "weight_scale": ("channel", "max", "power2"),
    "weight_rounding": ("compensated", "nearest"),
    "rounding": ("UPWARD", "TONEAREST"),
    "partition_conversions": ("disabled", "enabled", "fully_integral"),
    "weight_group_size": (16, 32, 64, 128, 256),
    "input_group_size": (0, 16, 32, 64, 128, 256),
}
DEFAULT_GROUP = 64
_BOUNDS = {
    "nbit_input": (2, 16),
    "nbit_weight": (2, 16),
    "nbit_activation": (8, 64),
    "skip_k_conv": (0, math.inf),
    "calibrate_chunk_by": (-1, math.inf),
    "global_scale": (1e-30, 1e30),
    "percentile": (50, 100),
    "bits_per_weight": (2, 32),
}
_NEEDS_OF_GROUPS = (
    "int8 inputs and weights, int32 accumulators, and float scales that follow the data. "
    "Drop it, or drop integer_only, global_scale and the other dtypes"
)

# Those that say how a layer's input is rounded, and all that one layer may have of its own.
_INPUT_OPTIONS = (
    "nbit_input",
    "dtype_input",
    "calibrate_mode",
    "global_scale",
    "percentile",
    "equalize",
    "token_ranges",
    "input_group_size",
    "weight_group_size",
    "rotate_groups",
)
PER_LAYER = (
    *_INPUT_OPTIONS,
    *("nbit_weight", "dtype_weight", "weight_scale", "weight_rounding", "bias_correction"),
    *("nbit_activation", "dtype_activation", "quantize_attention"),
)
PRECISION_OPTIONS = frozenset(
    {"nbit_input", "nbit_weight", "nbit_activation", "dtype_weight", "weight_group_size", "store_lowbit_output"}
    | {"bits_per_weight"}
)
# Pairs of a name or a pattern, and the options' names and values.
LayerOptions = tuple[tuple[str, tuple[tuple[str, object], ...]], ...]


@dataclass(frozen=True)
class QConfig:
    """Holds a set of options. Use it in a `with` statement; scopes nest, and each thread has its own."""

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

    layer_options: LayerOptions = ()

    min_sqnr: float | None = None
    metric: Callable[[Untyped], float] | None = None
    min_metric: float | None = None

    integer_only: bool = False
    round_for_shift: bool = True
    rounding: str = "UPWARD"
    store_lowbit_output: bool = False
    partition_conversions: str = "disabled"
    do_simulation: bool = False

    weight_group_size: int | None = None
    input_group_size: int | None = None
    rotate_groups: bool | None = None
    bits_per_weight: float | None = None

    @functools.cached_property
    def _of_layers(self) -> dict[str, QConfig | None]:
        """Remembers `for_layer`, since a budget gives every layer a pattern."""
        return {}

    def __enter__(self) -> QConfig:
        _scopes.set((*_scopes.get(), self))
        return self

    def __exit__(self, *exception: object) -> None:
        _scopes.set(_scopes.get()[:-1])


_scopes: contextvars.ContextVar[tuple[QConfig, ...]] = contextvars.ContextVar("qconfig", default=(QConfig(),))
OPTION_TYPES = {field.name: str(field.type) for field in fields(QConfig)}


def _scalar(name: str, value: object, kind: str) -> object:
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


def _pairs(value: object, what: str) -> list[tuple[str, object]]:
    """Return the items of a dict, or of the pairs that a `QConfig` and the command line hold."""
    items = list(value.items()) if isinstance(value, Mapping) else value
    if isinstance(items, list | tuple) and all(
        isinstance(x, tuple) and len(x) == 2 and isinstance(x[0], str) for x in items
    ):
        return list(items)
    example = 'layer_options={"conv1": {"nbit_weight": 4}}'
    raise QuantizationError(f"{what} must be a dict, as in {example}, but got {value!r}.")


def _layer_options(value: object) -> LayerOptions:
    entries = []
    for pattern, given in _pairs(value, "Option layer_options"):
        options = _all_checked(dict(_pairs(given, f"The options of {pattern!r}")))
        for name in options.keys() - set(PER_LAYER):
            hint = " skip_layers keeps a layer float." if name.startswith("skip") else ""
            raise QuantizationError(f"Option {name} is for the whole model, so {pattern!r} can't have its own.{hint}")
        entries.append((pattern, tuple(options.items())))
    return tuple(entries)


def _checked(name: str, value: Untyped) -> object:
    if name not in OPTION_TYPES:
        raise QuantizationError(f"There is no option {name!r}.{suggestion(name, OPTION_TYPES)}")
    if name == "layer_options":
        return _layer_options(() if value is None else value)
    kind = OPTION_TYPES[name].removesuffix(" | None")
    if value is None and (kind != OPTION_TYPES[name] or kind.startswith("tuple")):
        return getattr(QConfig, name)
    if kind.startswith("tuple"):
        items = value if isinstance(value, Iterable) and not isinstance(value, str) else [value]
        return tuple(_scalar(name, item, "int" if "int" in kind else "str") for item in items)
    value = _scalar(name, value, kind)
    if name in CHOICES and value not in CHOICES[name]:
        choices = ", ".join(map(str, CHOICES[name]))
        raise QuantizationError(
            f"Option {name} can't be {value!r}; it takes {choices}.{suggestion(str(value), map(str, CHOICES[name]))}"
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
    if config.weight_group_size and not allows_groups(config):
        raise QuantizationError(f"weight_group_size needs {_NEEDS_OF_GROUPS}.")
    if config.bits_per_weight and not allows_groups(config):
        raise QuantizationError(f"bits_per_weight needs {_NEEDS_OF_GROUPS}.")
    if config.bits_per_weight and (config.min_sqnr is not None or config.metric or config.do_simulation):
        raise QuantizationError(
            "bits_per_weight limits the file's size, which min_sqnr, metric and do_simulation don't heed. Drop one."
        )
    if (config.metric is None) != (config.min_metric is None):
        raise QuantizationError("Give `metric` and `min_metric` together: a function of a Model, and its threshold.")
    if config.do_simulation and config.partition_conversions != "disabled":
        raise QuantizationError("A simulated model has no conversions. Drop do_simulation or partition_conversions.")
    if is_integer_only(config) and (config.min_sqnr is not None or config.metric):
        raise QuantizationError("min_sqnr and metric return layers to float, which an integer-only model can't have.")


def _overridden(config: QConfig) -> dict[str, str]:
    """Return, for each option that others leave with no effect, why that is and what to do.

    What `relay.quantize` took together is not among them, since its users' scripts must keep working.
    """
    mode, weight_groups = config.calibrate_mode, config.weight_group_size
    found = [
        ("percentile", mode != "percentile", f"calibrate_mode is {mode!r}. Drop one of the two"),
        (
            "weight_scale",
            weight_groups,
            "weight_group_size gives each group a scale of its own. Drop it, or move it to layer_options",
        ),
        (
            "input_group_size",
            weight_groups and config.input_group_size != weight_groups,
            f"weight_group_size={weight_groups} gives the input the same groups. Drop it",
        ),
        (
            "input_group_size",
            config.input_group_size and not allows_groups(config),
            f"groups need {_NEEDS_OF_GROUPS}",
        ),
        (
            "rotate_groups",
            config.rotate_groups and not (group_size(config) and config.weight_scale == "channel"),
            "other options leave it no groups with scales of their own. Drop it",
        ),
        (
            "token_ranges",
            group_size(config),
            "groups are quantized dynamically. Drop it, or set input_group_size=0 and no weight_group_size",
        ),
    ]
    return {name: why for name, applies, why in found if applies and getattr(config, name) != getattr(QConfig, name)}


def _refuse_overridden(config: QConfig, given: Collection[str]) -> None:
    """Raise if one of the `given` options has no effect. A layer's own may well override those of its scope."""
    for name, why in _overridden(config).items():
        if name in given:
            raise QuantizationError(f"{name}={getattr(config, name)!r} would have no effect: {why}.")


def _modes_of_layers(layer_options: LayerOptions) -> set[object]:
    return {value for _, options in layer_options for name, value in options if name == "calibrate_mode"}


def _all_checked(options: Mapping[str, object]) -> dict[str, Untyped]:
    checked: dict[str, Untyped] = {name: _checked(name, value) for name, value in options.items()}
    if "global_scale" in checked:
        # As in relay.quantize, where that is the default mode.
        checked.setdefault("calibrate_mode", "global_scale")
    if "percentile" in checked and "percentile" not in _modes_of_layers(checked.get("layer_options", ())):
        checked.setdefault("calibrate_mode", "percentile")
    return checked


def qconfig(**options: object) -> QConfig:
    """Return options for `quantize`, for a `with` block. Those that aren't given take their defaults."""
    config = QConfig(**_all_checked(options))
    _check_together(config)
    if config.bits_per_weight and config.nbit_weight != QConfig.nbit_weight:
        raise QuantizationError(
            "bits_per_weight chooses each layer's nbit_weight. Drop it, or move it to layer_options."
        )
    # The scope's `percentile` may be meant for the layers that have that mode.
    _refuse_overridden(config, options.keys() - _modes_of_layers(config.layer_options))
    return config


def matches(name: str, patterns: Iterable[str]) -> bool:
    return any(name == pattern or fnmatch.fnmatchcase(name, pattern) for pattern in patterns)


def for_layer(config: QConfig, name: str) -> QConfig:
    """Return `config` with that layer's own options applied. Of several patterns that match, the last wins."""
    if not config.layer_options:
        return config
    if name not in config._of_layers:
        config._of_layers[name] = _with_own_options(config, name)
    return config._of_layers[name] or config


def _with_own_options(config: QConfig, name: str) -> QConfig | None:
    own: dict[str, Untyped] = {}
    for pattern, options in config.layer_options:
        own.update(options if matches(name, [pattern]) else ())
    if not own:
        return None
    try:
        _check_together(result := replace(config, **own))
        _refuse_overridden(result, own)
    except QuantizationError as error:
        raise QuantizationError(f"In the options of {name!r}: {error}") from None
    return result


def input_options(config: QConfig) -> tuple[object, ...]:
    """Return the options that decide how an input is quantized. Layers that agree on them can share it."""
    return tuple(getattr(config, name) for name in _INPUT_OPTIONS)


def current_qconfig() -> QConfig:
    """Return the innermost scope of this thread, or the defaults."""
    return _scopes.get()[-1]


def is_in_scope() -> bool:
    return len(_scopes.get()) > 1


def is_integer_only(config: QConfig) -> bool:
    return config.integer_only or config.partition_conversions == "fully_integral"


def names_a_precision(config: QConfig) -> bool:
    """Return whether the options ask for other integers or scales than the default ones, which the planner keeps."""
    is_changed = any(getattr(config, name) != getattr(QConfig, name) for name in PRECISION_OPTIONS)
    return is_changed or is_integer_only(config) or config.calibrate_mode == "global_scale"


def widens_accumulators(config: QConfig) -> bool:
    """Tells whether a layer that could overflow int32 accumulates in int64, as inputs of over 8 bits often need to."""
    return config.nbit_input > 8 and (config.nbit_activation, config.dtype_activation) == (32, "int32")


def allows_groups(config: QConfig) -> bool:
    dtypes = config.dtype_input, config.dtype_weight, config.dtype_activation
    return (
        dtypes == ("int8", "int8", "int32") and not is_integer_only(config) and config.calibrate_mode != "global_scale"
    )


def group_size(config: QConfig) -> int:
    """Return the group size of a dense layer's input, or 0 if it has no groups."""
    size = DEFAULT_GROUP * bool(config.rotate_groups) if config.input_group_size is None else config.input_group_size
    return config.weight_group_size or size * allows_groups(config)


def uses_fixed_point(config: QConfig) -> bool:
    """Only fixed point has shifts, so asking for another rounding of them selects it."""
    return is_integer_only(config) or not config.round_for_shift or config.rounding != "UPWARD"

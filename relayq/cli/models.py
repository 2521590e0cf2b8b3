"""Reads MODEL: ONNX, MXNet, a GluonCV name, a saved TVM module, or a file from `Model.save`."""

from __future__ import annotations

import argparse
import contextlib
import errno
import functools
import json
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from ..api.onnx import dynamic_dimensions, from_onnx
from ..compat import Module, load_json, load_params
from ..compiler.passes.dynamic_shapes.resolve import resolve
from ..data.arrays import fits
from ..dialects import dialect
from ..dialects.specialize import specialize
from ..errors import QuantizationError, require, suggestion
from ..formats.archive import is_zip_file
from ..frontends.mxnet.importer import from_mxnet, import_mxnet
from ..ir import Mismatch, Node, ops
from . import unused
from .output import say

Shapes = Mapping[str, Sequence[int]]
Declared = Mapping[str, Sequence[int | None]]  # None where a dimension is dynamic
Imported = tuple[Module, object]


def is_saved_model(path: str) -> bool:
    return path.endswith(".rq") or (os.path.isfile(path) and is_zip_file(path))


def _declared(inputs: Sequence[Node]) -> dict[str, list[int | None]]:
    return {x.name: [dim if isinstance(dim, int) else None for dim in x.shape] for x in inputs}


def _given_shapes(names: Sequence[str], args: argparse.Namespace) -> dict[str, list[int]]:
    shapes: dict[str, list[int]] = {}
    for given, dims in args.shape:
        if (name := given or next(iter(names), "")) not in names:
            raise QuantizationError(
                f"--shape: {args.model} has no input {name!r}.{suggestion(name, names)} "
                f"Its inputs are: {', '.join(names)}."
            )
        if shapes.setdefault(name, dims) != dims:
            raise QuantizationError(f"--shape gives input {name!r} two shapes. Name each input once: NAME=1,3,224,224")
    return shapes


def _shapes(declared: Declared, args: argparse.Namespace, may_stay_dynamic: bool = False) -> Shapes:
    """Return the inputs' shapes. A dynamic batch becomes 1, and other dimensions need a flag or stay dynamic."""
    shapes = _given_shapes(list(declared), args)
    for name, dims in declared.items():
        if name in shapes or None not in dims:
            continue
        sizes = iter(args.size if args.size and len(dims) == 4 and dims[1:].count(None) == 2 else ())
        fixed = [dims[0] or 1, *(dim or next(sizes, 0) for dim in dims[1:])]
        if 0 not in fixed:
            shapes[name] = fixed
            say(f"Input {name!r} is fixed at {'x'.join(map(str, fixed))}; --shape changes that.")
        elif not may_stay_dynamic:
            example = ",".join(str(dim or "N") for dim in fixed)
            raise QuantizationError(
                f"Input {name!r} of {args.model} has dynamic dimensions. Fix them: --shape {name}={example}"
            )
    return shapes


def _dynamic_unless_fixed(read: Callable[[Shapes], Imported], declared: Declared, args: argparse.Namespace) -> Imported:
    """Import the model with dynamic shapes, unless a flag fixes them or each batch size would need a build."""
    is_dynamic = [name for name, dims in declared.items() if None in dims]
    if args.shape or args.size or not is_dynamic:
        return read(_shapes(declared, args, may_stay_dynamic=True))
    if any(None in dims[1:] for dims in declared.values()):
        mod, params = read({})
    else:
        try:
            mod, params = read({})
            graph = dialect.read(mod, params)
        except QuantizationError:  # Some models can be imported only with a static batch.
            return read(_shapes(declared, args))
        if isinstance(resolve(graph), Mismatch):
            return read(_shapes(declared, args))
    say(f"The dynamic dimensions of {', '.join(map(repr, is_dynamic))} stay dynamic; --shape fixes them.")
    return mod, params


def _check_fit(inputs: Sequence[Node], shapes: Shapes, model: str, fix: str) -> None:
    for x in inputs:
        if x.name in shapes and not fits(tuple(shapes[x.name]), x):
            takes = "x".join(str(dim if isinstance(dim, int) else "N") for dim in x.shape)
            raise QuantizationError(f"--shape can't change {model}, whose input {x.name!r} is {takes}. {fix}")


def example_inputs(inputs: Sequence[Node], args: argparse.Namespace) -> Sequence[Node]:
    """Return a built model's inputs with the flags' shapes. Dimensions with no flag follow the data, if any."""
    shapes = _given_shapes([x.name for x in inputs], args) if args.input else _shapes(_declared(inputs), args)
    _check_fit(inputs, shapes, args.model, "Drop the flag, or quantize the float model again with it.")
    return [ops.var(x.name, tuple(shapes[x.name]), x.dtype) if x.name in shapes else x for x in inputs]


def _gluoncv(args: argparse.Namespace) -> Imported:
    import_mxnet()
    zoo, name = require("gluoncv").model_zoo, args.model
    if name not in zoo.get_model_list():
        raise QuantizationError(f"{name} is neither a file nor the name of a GluonCV model.")
    is_detector = name.startswith(("ssd", "yolo"))
    side = (
        int(name.split("_")[1])
        if name.startswith("ssd")
        else 416
        if is_detector
        else 299
        if "inception" in name
        else 224
    )
    options = {"pretrained": not args.params, **({"pretrained_base": False} if is_detector else {})}
    try:
        with contextlib.redirect_stdout(sys.stderr):
            block = zoo.get_model(name, **options)
    except (OSError, RuntimeError) as error:
        raise QuantizationError(
            f"The weights of {name} can't be downloaded ({type(error).__name__}). Give a copy with --params."
        ) from None
    if args.params:
        try:
            block.load_parameters(os.fspath(args.params))
        except (AssertionError, RuntimeError):
            raise QuantizationError(f"{args.params} doesn't hold the weights of {name}, or is cut short.") from None
    return from_mxnet(block, _shapes({"data": [None, 3, *(args.size or (side, side))]}, args))


def _mxnet(path: Path, text: str, args: argparse.Namespace) -> Imported:
    mx = import_mxnet()
    checkpoints = sorted(path.parent.glob(f"{path.stem.removesuffix('-symbol')}-[0-9][0-9][0-9][0-9].params"))
    weights = args.params or (checkpoints[-1] if checkpoints else path.with_suffix(".params"))
    weights.stat()
    try:
        symbol, stored = mx.sym.load_json(text), mx.nd.load(str(weights))
    except mx.MXNetError:
        raise QuantizationError(f"{path} or {weights} is not an MXNet file, or is cut short.") from None
    values = {name.partition(":")[2] or name: value for name, value in stored.items()}
    free = [name for name in symbol.list_inputs() if name not in values and not name.endswith("label")]
    return from_mxnet(symbol, _shapes({name: [None, 3, None, None] for name in free}, args), arg_params=values)


def _tvm_module(path: Path, text: str, args: argparse.Namespace) -> Imported:
    try:
        mod = dialect.as_module(load_json(text))
    except (RuntimeError, TypeError, ValueError, KeyError):
        raise QuantizationError(f"{path} is not a {dialect.name} module from this TVM's `tvm.ir.save_json`.") from None
    params = load_params(args.params) if args.params else None

    def with_shapes(shapes: Shapes) -> Imported:
        if not shapes:
            return mod, params
        graph = dialect.read(dialect.with_input_shapes(mod, shapes), params)
        _check_fit(graph.inputs, shapes, args.model, "Export it with that shape, or a dynamic one.")
        return dialect.write(specialize(graph, shapes)), None

    return _dynamic_unless_fixed(with_shapes, _declared(dialect.read(mod, params).inputs), args)


def _from_json(path: Path, args: argparse.Namespace) -> Imported:
    content = path.read_bytes()
    try:
        text = content.decode(json.detect_encoding(content))
        described = json.loads(text)  # which also finds damage, before TVM's vaguer error
    except ValueError:
        raise QuantizationError(f"{path} is not a model: its JSON is damaged or cut short.") from None
    return (_mxnet if isinstance(described, dict) and "arg_nodes" in described else _tvm_module)(path, text, args)


def read_module(args: argparse.Namespace) -> Imported:
    """Return `(mod, params)`, with the shapes that the flags fix."""
    path = Path(args.model)
    if is_saved_model(args.model):
        path.stat()
        raise QuantizationError(
            f"{path} is a compiled model or another zip file. Give the float model, such as an ONNX file."
        )
    if not path.exists():
        # Such as "mobilenet1.0", whose suffix is a number.
        if path.name == args.model and not path.suffix[1:2].isalpha():
            unused.warn(args, ["cut_at"], "only an ONNX model can be cut")
            return _gluoncv(args)
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), args.model)
    if path.suffix == ".params":
        if args.params != path:
            unused.warn(args, ["params"], f"the weights are those of {path}")
        args.params, path = path, path.with_name(f"{path.stem.rpartition('-')[0]}-symbol.json")
    with path.open("rb") as file:
        is_json = file.read(64).lstrip().startswith(b"{") or path.suffix == ".json"
    if is_json:
        unused.warn(args, ["cut_at"], "only an ONNX model can be cut")
        return _from_json(path, args)
    unused.warn(args, ["params"], "an ONNX model holds its own weights")
    declared = dynamic_dimensions(path, [name for name, _ in args.shape])
    return _dynamic_unless_fixed(functools.partial(from_onnx, path, outputs=args.cut_at), declared, args)

"""Implements each subcommand."""

from __future__ import annotations

import argparse
import functools
import time
import warnings
import zipfile
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np

from ..aliases import Json
from ..api.build import build
from ..api.export import export as export_library
from ..api.model import Model, load
from ..api.onnx import as_exported, to_onnx
from ..api.quantize import quantize as quantize_module
from ..api.quantize import quantize_for
from ..api.report import measured, stored_report
from ..api.report import report as measure
from ..compat import Module
from ..config import OPTION_TYPES, QConfig, current_qconfig, is_integer_only, names_a_precision, qconfig
from ..data.images import Preprocessing
from ..dialects import dialect
from ..errors import QuantizationError, RelayqWarning
from ..files import check_writable, replacing
from ..formats import metadata, model_file, onnx_metadata
from ..ir import Array, Graph, Node
from ..quantizer import given_groups
from ..quantizer.calibration.statistics import Statistics, is_statistics_file
from ..runtime.remote import session_for
from . import scores, unused
from .data import Data
from .models import example_inputs, is_saved_model, read_module
from .output import progress, say, show
from .preprocessing import IMAGE_FLAGS, ImageInput, is_imagenet_classifier, takes_images

MAX_SAMPLES = 256
_SAMPLES_IN_REPORT, _CLASSES_SHOWN = 8, 5
_ROUNDING = 1e-9  # so that a drop of exactly the budget is within it


def _announced(data: Data, args: argparse.Namespace) -> Data:
    unused.image_flags(args, data.inputs, data)
    if data.ignored:
        say(f"Ignoring {data.ignored} other files in {data.path}.")
    if data.image_input:
        say(str(data.image_input))
    return data


def _data(path: Path, inputs: Sequence[Node], args: argparse.Namespace, notes: Json) -> Data:
    return _announced(Data(path, inputs, args, notes.get("preprocessing"), notes.get("defaults", ())), args)


def _data_to_quantize_on(path: Path, mod: Module, graph: Graph, args: argparse.Namespace) -> Data:
    """A wrong guess would stay in the model's scales, so only an ImageNet classifier gets one."""
    data = Data(path, graph.inputs, args, None, onnx_metadata.defaults(mod))
    if data.image_input and not is_imagenet_classifier(graph.outputs):
        data.image_input.refuse_guesses(args.model)
    return _announced(data, args)


def _published_notes(inputs: Sequence[Node], args: argparse.Namespace) -> Json:
    """Return the preprocessing that came with a model, to be saved with it although no image was read."""
    no_flags = argparse.Namespace(**{**vars(args), **dict.fromkeys((*IMAGE_FLAGS, "size"))})
    found = ImageInput(inputs, no_flags, {}) if takes_images(inputs) else None
    return {"preprocessing": asdict(found.preprocessing)} if found and found.origins else {}


def _refuse_overwriting(output: Path, *sources: Path | str | None) -> None:
    check_writable(output)
    if output.exists() and any(source and Path(source).exists() and output.samefile(source) for source in sources):
        raise QuantizationError(f"{output} is one of the inputs. Write to another file.")


def _within_budget(mod: Module, params: object, graph: Graph, args: argparse.Namespace) -> QConfig:
    data = _data_to_quantize_on(args.evaluation, mod, graph, args)

    def top1(model: Model, description: str = "Evaluating") -> float:
        return scores.accuracy(scores.ranks(model, data, args.labels, description) < 1).value

    threshold = top1(build(mod, params=params), "Evaluating the float model") - args.max_drop
    say(f"Top-1 must be {threshold:.2f}% or more.")
    return replace(current_qconfig(), metric=top1, min_metric=threshold - _ROUNDING)


def _quantized(mod: Module, params: object, args: argparse.Namespace, is_onnx: bool) -> tuple[Module, Json]:
    """Return the module, and what to note beside it."""
    inputs = (graph := dialect.read(mod, params)).inputs
    if metadata.is_quantized(mod) and not (given_groups.is_adopted(mod) and names_a_precision(current_qconfig())):
        say("The model is already quantized, so it keeps its own scales.")
        unused.all_options(args)
        unused.image_flags(args, inputs, None)
        return mod, _published_notes(inputs, args)
    has_samples = args.calibration is not None and not is_statistics_file(args.calibration)
    unused.options(args, current_qconfig(), has_samples)
    if args.evaluation and (not has_samples or is_integer_only(current_qconfig())):
        raise QuantizationError(
            "--max-drop ranks layers on samples, and returns some to float. Give --calibration with images or arrays, "
            "and no --integer-only."
        )
    if is_onnx and args.symmetric and args.calibration is None:
        message = "With no --calibration, no activation has a static range, so --symmetric leaves them all in float."
        warnings.warn(message, RelayqWarning, stacklevel=1)
    if not has_samples:
        unused.image_flags(args, inputs, None)
        notes = _published_notes(inputs, args)
        return quantize_module(mod, params, args.calibration and Statistics.load(args.calibration)), notes
    data, most = _data_to_quantize_on(args.calibration, mod, graph, args), args.samples or MAX_SAMPLES
    notes = {"preprocessing": asdict(data.preprocessing)} if data.preprocessing else _published_notes(inputs, args)
    if data.count(most + 1) > most:
        say(f"Using {most} of the samples in {args.calibration}, spread evenly; --samples changes that.")
    # The file rounds in more places than relayq's kernels do, so it is the one to measure.
    exported = functools.partial(as_exported, symmetric=bool(args.symmetric)) if is_onnx else None
    with _within_budget(mod, params, graph, args) if args.evaluation else current_qconfig():
        qmod = quantize_for(exported, mod, params, progress(data.samples(most), "Calibrating", data.count(most)))
    say("Measuring each layer's error")
    errors = measured(qmod, mod, params, data.samples(_SAMPLES_IN_REPORT), exported(qmod) if exported else None)
    return qmod, {"report": errors._as_dict(), **notes}


def quantize(args: argparse.Namespace) -> None:
    start = time.perf_counter()
    config = qconfig(
        **{name: value for name, value in vars(args).items() if name in OPTION_TYPES and value is not None}
    )
    _refuse_overwriting(args.output, args.model, args.params, args.calibration, args.evaluation, args.labels)
    if (args.evaluation is None) != (args.max_drop is None):
        raise QuantizationError(
            "Give --evaluation and --max-drop together: labelled data, and the top-1 that it may lose."
        )
    is_onnx = args.output.suffix.lower() == ".onnx"
    unused.output_flags(args, is_onnx)
    mod, params = read_module(args)
    with config:
        qmod, notes = _quantized(mod, params, args, is_onnx)
    if is_onnx:
        content = to_onnx(qmod, bool(args.symmetric)).SerializeToString()
        with replacing(args.output) as file:
            file.write(content)
        notes = {"report": measure(qmod)._as_dict(), **notes}
    else:
        say("Compiling")
        model = build(qmod, args.target or "llvm", threads=args.threads)
        unused.threads(args, model)
        model._notes.update(notes)
        notes = model._notes
        model.save(args.output)
    size, report = args.output.stat().st_size, stored_report(notes, str(args.output))
    fields = {"output": str(args.output), "bytes": size, "seconds": time.perf_counter() - start, **notes}
    show(args.json, fields, f"Wrote {args.output} ({size / 1e6:.1f} MB). {report._summary()}")


def _model(args: argparse.Namespace) -> tuple[Model, Sequence[Node]]:
    """Return the model, and its inputs as the flags fix them."""
    if not is_saved_model(args.model):
        mod, params = read_module(args)
        model = build(mod, args.target or "llvm", params, args.threads)
    elif args.params or args.cut_at:
        raise QuantizationError(
            f"{'--params' if args.params else '--cut-at'} can't change {args.model}, a saved model. "
            "Drop the flag, or quantize the float model with it."
        )
    else:
        model = load(args.model, args.target, args.threads)
    unused.threads(args, model)
    return model, example_inputs(model._inputs, args)


def benchmark(args: argparse.Namespace) -> None:
    (model, inputs), feed = _model(args), None
    stored = model._notes.get("preprocessing")
    if args.input:
        data = _data(args.input, inputs, args, model._notes)
        feed = data.as_feed(next(data.samples(1)))
    else:
        say("Timing on made-up inputs, which need no preprocessing; --input gives real ones.")
        unused.image_flags(args, inputs, None)
        if not all(x.is_static for x in model._inputs):
            feed = {x.name: np.ones(x.dims, x.dtype) for x in inputs}
    if stored and not args.input:
        say(f"The model was saved with this preprocessing: {Preprocessing(**stored)}.")
    device, timing = model._device, model.benchmark(feed, args.runs, args.remote)
    fields = {**asdict(timing), "target": device.options, "threads": device.threads, "preprocessing": stored}
    threads = f"{device.threads} thread{'s' * (device.threads > 1)}"
    where = device.options.get("arch") or f"{threads} of {device.options.get('mcpu', device.needs[0])}"
    text = f"{timing} on {where}"
    if args.profile:
        profile = model.profile(feed, remote=args.remote)
        fields, text = {**fields, **asdict(profile)}, f"{profile}\n{text}"
    show(args.json, fields, text)


def report(args: argparse.Namespace) -> None:
    result = stored_report(model_file.read_notes(args.model), args.model)
    if args.html:
        _refuse_overwriting(args.html, args.model)
        result.to_html(args.html)
        say(f"Wrote {args.html}.")
    show(args.json, result._as_dict(), str(result))


def _ranks(args: argparse.Namespace) -> Iterator[Array]:
    """Yield each model's ranks of the right classes. All get the preprocessing of the first that has one."""
    notes = (model_file.read_notes(path) for path in args.models if is_saved_model(path))
    stored = next(filter(None, (x.get("preprocessing") for x in notes)), None)
    for path in args.models:
        is_for_another = is_saved_model(path) and not all(map(is_saved_model, args.models))
        own = argparse.Namespace(**{**vars(args), "model": path, "params": None if is_for_another else args.params})
        model, inputs = _model(own)
        data = _data(args.input, inputs, own, {"preprocessing": stored, **model._notes})
        yield scores.ranks(model, data, args.labels, f"Evaluating {path}")


def evaluate(args: argparse.Namespace) -> None:
    if args.max_drop is not None and len(args.models) < 2:
        raise QuantizationError("--max-drop compares models. Give the float one, then the quantized one, then DATA.")
    first, *_ = ranks = list(_ranks(args))
    results, lines, drops = [], [f"{len(first)} samples. In percent, with 95% intervals:"], []
    for number, (path, own) in enumerate(zip(args.models, ranks, strict=True)):
        found = {f"top{k}": scores.accuracy(own < k) for k in (1, 5)}
        lines.append(f"{path}: top-1 {found['top1']}, top-5 {found['top5']}")
        if number:
            found.update((f"top{k}_change", scores.change(first < k, own < k)) for k in (1, 5))
            lines.append(f"  change: top-1 {found['top1_change']:+}, top-5 {found['top5_change']:+}")
            drops.append((-found["top1_change"].value, path))
        results.append({"model": path, **{key: asdict(value) for key, value in found.items()}})
    show(args.json, {"samples": len(first), "models": results}, "\n".join(lines))
    if args.max_drop is not None and (worst := max(drops))[0] > args.max_drop + _ROUNDING:
        raise QuantizationError(
            f"{worst[1]} loses {worst[0]:.2f} points of top-1, and --max-drop is {args.max_drop:g}. "
            "`relayq quantize` with --evaluation and --max-drop returns layers to float until it holds."
        )


def export(args: argparse.Namespace) -> None:
    if args.output.suffix.lower() == ".onnx" or (Path(args.model).is_file() and not is_saved_model(args.model)):
        raise QuantizationError(
            "export makes a C library of a saved model. `relayq quantize MODEL -o OUT` saves one, "
            "or writes ONNX if OUT ends in .onnx."
        )
    paths = list(map(str, export_library(args.model, args.output, args.name, args.target)))
    show(args.json, {"files": paths}, f"Wrote {', '.join(paths)}.")


def _summary(output: Array, rows: int) -> str:
    """Describe an output in one line. `rows` is the number of distinct samples in the batch."""
    shape = "x".join(map(str, output.shape))
    if not output.size:
        return f"{output.dtype} {shape}"
    if output.ndim != 2 or output.dtype.kind != "f":
        return f"{output.dtype} {shape}, from {output.min().item():.4g} to {output.max().item():.4g}"
    best = ([f"{index} ({row[index]:.3f})" for index in np.argsort(-row)[:_CLASSES_SHOWN]] for row in output[:rows])
    return " | ".join(map(", ".join, best))


def _save_outputs(path: Path, results: dict[str, list[Array]], names: Sequence[str]) -> None:
    """Save each output under its number, and under its name too, unless that is taken."""
    numbered, named = {"names": np.array(list(results))}, dict[str, Array]()
    for number, (name, *column) in enumerate(zip(names, *results.values(), strict=True)):
        is_even = len({x.shape for x in column}) == 1
        parts = {"": np.stack(column)} if is_even else {f"_{sample}": x for sample, x in enumerate(column)}
        numbered.update((f"output{number}{suffix}", x) for suffix, x in parts.items())
        named.update((name + suffix, x) for suffix, x in parts.items())
    # `np.savez` would take some names for its own arguments.
    with replacing(path) as file, zipfile.ZipFile(file, "w") as archive:
        for key, array in {**numbered, **named, **numbered}.items():
            with archive.open(f"{key}.npy", "w", force_zip64=True) as member:
                np.save(member, array)


def run(args: argparse.Namespace) -> None:
    if args.output:
        _refuse_overwriting(args.output, args.model, args.params, args.input)
    (model, inputs), results = _model(args), {}
    data = _data(args.input, inputs, args, model._notes)
    remote, has_said = args.remote and session_for(args.remote), False
    for name, sample in data.named(data.files):
        rows = len(np.atleast_1d(sample[inputs[0].name]))
        if rows < data.batch and not has_said:
            has_said = True
            say(
                f"The model takes a batch of {data.batch}, so each sample runs alone, in every row. "
                f"An array of shape (N, {data.batch}, ...) runs as whole batches."
            )
        outputs = model.run(data.as_feed(sample), remote)
        if not args.json:
            print(f"{name}: {'; '.join(_summary(x, rows) for x in outputs)}")
        if args.json or args.output:
            results[name] = outputs
    if args.output:
        _save_outputs(args.output, results, model.output_names)
    if args.json:
        listed = ({"input": name, "outputs": [x.tolist() for x in outputs]} for name, outputs in results.items())
        show(True, [{**fields, "output_names": model.output_names} for fields in listed], "")

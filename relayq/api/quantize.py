"""Implements `quantize` and `calibrate`."""

from __future__ import annotations

import functools
import tempfile
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from ..compat import Module
from ..config import QConfig, current_qconfig, for_layer, group_size, is_integer_only
from ..dialects import dialect
from ..dialects.reading import borrowing_weights
from ..errors import QuantizationError, RelayqWarning, warn_once
from ..formats import metadata, onnx_metadata
from ..formats.quantized import with_whole_ops
from ..garbage import fewer_collections
from ..ir import Graph, Node, traits
from ..ir.ops import is_layer
from ..progress import with_progress
from ..quantizer import conversions, decisions, functions, given_groups, result_ranges
from ..quantizer.accuracy import floor, sensitivity, static_inputs
from ..quantizer.accuracy.sqnr import NO_SIGNAL, Reference, smooth_outputs
from ..quantizer.annotate import annotate
from ..quantizer.budget import widths
from ..quantizer.calibration.calibrator import Calibrator, needs_histograms, needs_moments, refuse_without_data
from ..quantizer.calibration.collect import Collector
from ..quantizer.calibration.dataset import Feed, feeds
from ..quantizer.calibration.fingerprint import Fingerprint, functions_before_layers, weight_hashes
from ..quantizer.calibration.observers import Moments
from ..quantizer.calibration.sites import Sites
from ..quantizer.calibration.statistics import Statistics
from ..quantizer.language_models import with_its_defaults
from ..quantizer.partition import check_names, partition
from ..quantizer.prepare import prepare, refuse_quantized
from ..quantizer.simulate import simulate
from ..quantizer.stages import Quantized, realize
from ..runtime.memory import release_free_memory
from . import checked
from .build import build, build_here
from .model import Model

# Few bits are the user's choice, and a language model with 14 dB still picks much the same words.
_POOR_DB, _POOR_DB_IN_GROUPS = 15.0, 8.0
_SAMPLES_CHECKED = 8
_VALUES_CHECKED = 1 << 22  # are enough, as one text's logits have


def read_float(mod: Module, params: object) -> tuple[Graph, list[str]]:
    """Return the prepared graph of the entry point, and the hashes of the model's weights."""
    if (is_quantized := metadata.is_quantized(mod)) and not given_groups.is_adopted(mod):
        raise QuantizationError(
            "The module is already quantized. Pass it to `relayq.build` as it is, or quantize the float model."
        )
    with borrowing_weights():
        graph = dialect.read(mod, params)
    graph = given_groups.in_float(graph) if is_quantized else graph
    refuse_quantized(graph)
    if not any(map(is_layer, graph.nodes)) and dialect.has_legalized_layers(mod):
        raise QuantizationError(
            "The module's layers are TIR kernels already, which can't be quantized. "
            "Quantize it before LegalizeOps, and before any pipeline that runs that pass."
        )
    return prepare(dialect.outline_loops(graph)), weight_hashes(graph)


def feeds_for(graph: Graph, dataset: object) -> Iterator[Feed]:
    assert graph.origin
    return feeds(dataset, graph.inputs, onnx_metadata.defaults(graph.origin.module))


def _feeds_to_calibrate_on(graph: Graph, dataset: object) -> Iterable[Feed]:
    given = feeds_for(graph, dataset)
    # The command line's datasets have a bar of their own.
    return given if hasattr(dataset, "format_meter") else with_progress(given, "calibrating", "samples")


def calibrate(mod: Module, params: object = None, dataset: object = None) -> Statistics:
    """Measure a float model on `dataset` once, for `quantize` to use with any options.

    This observes every tensor, so it takes longer than the calibration inside `quantize`.
    """
    if dataset is None:
        raise QuantizationError("calibrate needs a dataset: `calibrate(mod, params, dataset)`.")
    with fewer_collections():
        graph, hashes = read_float(dialect.as_module(mod), params)
        sites, config = Sites(graph).under_any_options(), current_qconfig()
        with Collector(graph, True, True, _SAMPLES_CHECKED, smooth_outputs(graph), _VALUES_CHECKED) as collector:
            collector.collect(sites, _feeds_to_calibrate_on(graph, dataset), config.calibrate_chunk_by)
            measured = sensitivity.observe(collector, partition(graph, QConfig()), floor.db_for(config))
    observations = {**collector.observations, **measured}
    behaviour = Fingerprint.of(graph, collector.feeds[0])
    return Statistics(hashes[0], collector.samples, observations, "", [behaviour], functions_before_layers(graph))


def _statistics(
    graph: Graph, hashes: Sequence[str], reasons: dict[Node, str], dataset: object, config: QConfig
) -> tuple[Statistics | None, Reference | None]:
    """Return what the calibrate stage needs, and a few feeds to check the result on."""
    if dataset is None and floor.is_given(config):
        raise QuantizationError("min_sqnr and metric need each layer's sensitivity, so give a dataset or Statistics.")
    if isinstance(dataset, Statistics):
        dataset._check_graph(hashes, graph)
        return dataset, None
    configs = [config, *(for_layer(config, node.name) for node in graph.nodes if not node.is_leaf)]
    if dataset is None:
        for own in configs:
            refuse_without_data(own)
        return None, None
    # A layer that returns to float changes which of its neighbours are rounded, but not the inputs of layers.
    annotations = annotate(graph, reasons, config)
    sites = Sites(graph).read_by(annotations.readers)
    sites += result_ranges.sites(graph, annotations)
    wanted = any(map(needs_histograms, configs)), any(map(needs_moments, configs))
    with Collector(graph, *wanted, _SAMPLES_CHECKED, smooth_outputs(graph), _VALUES_CHECKED) as collector:
        collector.collect(sites, _feeds_to_calibrate_on(graph, dataset), config.calibrate_chunk_by)
        measured = sensitivity.observe(collector, reasons, floor.db_for(config)) if floor.applies(config) else {}
    return Statistics(hashes[0], collector.samples, {**collector.observations, **measured}), Reference.of(collector)


def _warn_if_poor(db: float, config: QConfig) -> None:
    if db < (_POOR_DB_IN_GROUPS if config.weight_group_size or config.bits_per_weight else _POOR_DB):
        cause = (
            "It is hardly more with the layers in float, so judge the model by its task."
            if floor.applies(config) and not config.layer_options
            else "`relayq.report` shows each layer's error, and min_sqnr sets a floor."
        )
        message = f"The SQNR on the calibration data is only {db:.1f} dB. {cause}"
        warnings.warn(message, RelayqWarning, stacklevel=4)


def _db_of(quantized: Quantized, reference: Reference, write: Callable[[Quantized], Module], config: QConfig) -> float:
    """Measure the SQNR. If only the outputs are compared, do so on the program that `build` will want."""
    outputs = quantized.original.outputs
    if set(outputs) == set(reference.tensors) and not config.do_simulation:
        runner = checked.runner_for(write(quantized))
        results = map(runner.run_in_place, reference.feeds)
        return reference.db([values[outputs.index(x)] for x in reference.tensors] for values in results)
    return reference.db_of(quantized.graph, list(map(quantized.counterpart, reference.tensors)))


def _saved_size(qmod: Module) -> int:
    with tempfile.TemporaryDirectory() as folder:
        build(qmod).save(path := Path(folder) / "model.rq")
        return path.stat().st_size


def _same_tensors(tensors: Sequence[Node], original: Graph, exported: Graph) -> list[Node]:
    """Find the smooth outputs of `original` in its export. The list is empty if they can't be told there."""
    if set(tensors) <= set(original.outputs):
        return [exported.outputs[original.outputs.index(x)] for x in tensors]
    found = smooth_outputs(exported)
    return found if [x.dims for x in found] == [x.dims for x in tensors] else []


def _warn_if_unchanged(records: Sequence[metadata.OpRecord]) -> None:
    with_arithmetic = [record for record in records if record.macs or record.op in traits.LAYERS]
    if with_arithmetic and all(record.reason for record in with_arithmetic):
        first = with_arithmetic[0]
        message = f"No layer was quantized. For the first, {first.name!r}, the reason is: {first.reason}."
        warnings.warn(message, RelayqWarning, stacklevel=4)


def _write(quantized: Quantized, mod: Module, config: QConfig, may_split: bool) -> Module:
    """Return `mod`, with the quantized function in place of its original."""
    graph = simulate(quantized) if config.do_simulation else quantized.graph
    graph = graph.within(mod)
    if may_split and config.partition_conversions != "disabled":
        return dialect.write_stages(graph, conversions.split(graph))
    return dialect.write(graph)


def _with_others(
    mod: Module, others: Sequence[Graph], in_float: Mapping[Graph, str], config: QConfig
) -> tuple[Module, list[metadata.OpRecord]]:
    """Quantize the functions beside the entry point dynamically, but for those with a reason to stay float."""
    records = []
    for other in others:
        assert other.origin
        result = realize(Calibrator(other, None, config), partition(other, config, in_float.get(other, "")))
        mod = _write(result, mod, config, may_split=False)
        records += [replace(record, name=f"{other.origin.function}/{record.name}") for record in result.records]
    return mod, records


def quantize(mod: Module, params: object = None, dataset: object = None) -> Module:
    """Quantize a float model, with the options of the enclosing `qconfig`.

    `mod` is a Relay or Relax IRModule or Function, and `params` maps its parameters' names to their values.
    `dataset` is any iterable of samples, each a dict of inputs, a tuple or a bare array; or `Statistics`.
    With none, activations are quantized dynamically.

    Returns a new IRModule in the same dialect, made of ordinary ops, with the weights bound as 8-bit constants.
    """
    with fewer_collections():
        return quantize_for(None, mod, params, dataset)


def quantize_for(export: Callable[[Module], Module] | None, mod: Module, params: object, dataset: object) -> Module:
    """Quantize so that the floor or the metric holds for what `export` makes of the result."""
    config = current_qconfig()
    mod, dataset = functions.with_entry_point(dialect.as_module(mod), params, dataset)
    graph, hashes = read_float(mod, params)
    if config.do_simulation:
        config = replace(config, integer_only=False, round_for_shift=True, rounding="UPWARD")
    assert graph.origin
    mod = graph.origin.module
    others = [] if is_integer_only(config) else functions.others(mod, params)
    check_names([graph, *others], config)
    config = with_its_defaults(graph, config)
    reasons = partition(graph, config)
    statistics, reference = _statistics(graph, hashes, reasons, dataset, config)
    calibrator = Calibrator(graph, statistics, config)
    deciding = functions.loop_bodies(decisions.deciding_ops(graph) if others else (), others)
    in_float = dict.fromkeys(deciding, decisions.REASON)
    mod, other_records = _with_others(mod, others, in_float, config)

    @functools.cache
    def write(candidate: Quantized) -> Module:
        records = static_inputs.within_the_floor(
            result_ranges.added_to(candidate.records, graph, statistics), calibrator
        )
        return metadata.attach(_write(candidate, mod, config, may_split=True), [*records, *other_records])

    if reference and reference.is_all_nonfinite and not floor.is_given(config):
        warnings.warn(NO_SIGNAL, RelayqWarning, stacklevel=3)
        reference = None

    @functools.cache
    def db_of(candidate: Quantized) -> float:
        assert reference
        release_free_memory()
        if export:
            exported = with_whole_ops(dialect.read(export(write(candidate))))
            if tensors := _same_tensors(reference.tensors, graph, exported):
                return reference.db_of(exported, tensors)
        return _db_of(candidate, reference, write, config)

    def built(candidate: Quantized) -> Model:
        return build(export(write(candidate))) if export else build_here(candidate.graph)

    def float_loops(reason: str) -> None:
        nonlocal mod, other_records
        mod, other_records = _with_others(mod, others, dict.fromkeys(bodies, reason) | in_float, config)
        write.cache_clear()
        db_of.cache_clear()

    bodies = functions.loop_bodies(graph.nodes, others) - deciding
    if config.bits_per_weight:
        quantized = widths.spend(calibrator, reasons, reference, lambda x: _saved_size(write(x)))
    elif statistics and floor.applies(config):
        quantized = floor.meet(
            calibrator, reasons, db_of if reference else None, built, float_loops if bodies else None
        )
    else:
        quantized = realize(calibrator, reasons)
        if statistics and reference:
            statistics._forget(Moments)
    if is_integer_only(config):
        conversions.require_integers(quantized, config)
    if reference and not floor.is_given(config):
        _warn_if_poor(db_of(quantized), config)
    elif statistics is None and config.calibrate_mode != "global_scale" and not group_size(config):
        warn_once(
            "With no dataset, quantization is dynamic. That is accurate, but a few dozen samples "
            "make the model faster: `quantize(mod, params, dataset)`.",
            stacklevel=4,
        )
    _warn_if_unchanged([*quantized.records, *other_records])
    return write(quantized)

"""What sets a language model's layers apart: outliers in their inputs, and a head that is an embedding table too."""

from __future__ import annotations

import glob
from dataclasses import replace

from ..config import DEFAULT_GROUP, QConfig, allows_groups, for_layer
from ..ir import Graph, Node, ops
from ..rules import embeddings
from .tied_tables import tied_layers

_IN_EIGHT_BITS: dict[str, object] = {"nbit_weight": 8, "weight_group_size": None}
_AS_A_TABLE = {
    **_IN_EIGHT_BITS,
    **{"weight_scale": "channel", "weight_rounding": "nearest"},
    **{"bias_correction": False, "equalize": False},
}


def tables(graph: Graph) -> list[Node]:
    return [x.inputs[0] for x in graph.nodes if embeddings.is_lookup(x) and x.is_float and x.inputs[0].rank == 2]


def _dense_layers(graph: Graph) -> list[ops.Dense]:
    return [x for x in graph.nodes if isinstance(x, ops.Dense) and x.has_matrices]


def _before_layers(graph: Graph) -> set[Node]:
    """The tensors whose values reach a layer as floats. Logits don't: at most, the token that they choose does."""
    found: set[Node] = set()
    for node in reversed(graph.nodes):
        if ops.is_layer(node) or (node in found and (node.is_float or not node.is_tensor)):
            found.update(node.inputs)
    return found


def heads(graph: Graph) -> list[ops.Dense]:
    """Return the last layers with an output for each token of the vocabulary, if the model has attention."""
    if not any(isinstance(x, ops.BatchMatmul) for x in graph.nodes):
        return []
    hidden, tied = _before_layers(graph), tied_layers(graph).values()
    last = [x for x in _dense_layers(graph) if x not in hidden and x.inputs[1].dims[0] > x.inputs[1].dims[1]]
    # A table of positions may have any layer's shape by chance, and is smaller than the vocabulary.
    vocabulary = max((table.dims for table in tables(graph)), default=None)
    return [x for x in last if x in tied or x.inputs[1].dims == vocabulary]


def with_its_defaults(graph: Graph, config: QConfig) -> QConfig:
    """Give a language model, or any with a budget, rotated groups. Options that say how to scale a layer come first."""
    if not (allows_groups(config) and ((found := heads(graph)) or config.bits_per_weight)):
        return config
    size = DEFAULT_GROUP * config.token_ranges if config.input_group_size is None else config.input_group_size
    rotates = config.rotate_groups
    if rotates is None:
        rotates = config.input_group_size is None and config.token_ranges and config.weight_scale == "channel"
    # Rounded just as its table is, a head needs no memory of its own. Where it is rotated, the table follows it.
    options = _AS_A_TABLE if not rotates else {} if config.bits_per_weight else _IN_EIGHT_BITS
    tied = [x for x in tied_layers(graph).values() if x in found and for_layer(config, x.name) == config]
    own = tuple((glob.escape(x.name), tuple(options.items())) for x in tied if options)
    return replace(config, input_group_size=size, rotate_groups=rotates, layer_options=(*config.layer_options, *own))

"""What sets a language model's layers apart: outliers in their inputs, and a head that is an embedding table too."""

from __future__ import annotations

import glob
from dataclasses import replace

import numpy as np

from ..config import QConfig, allows_groups, for_layer
from ..ir import Graph, Node, ops
from ..rules import embeddings

# One range for a whole token would leave most of its elements at zero, beside an outlier.
_INPUT_GROUP = 64
_AS_A_TABLE = {
    **{"nbit_weight": 8, "weight_group_size": None, "weight_scale": "channel", "weight_rounding": "nearest"},
    **{"bias_correction": False, "equalize": False},
}


def _tables(graph: Graph) -> list[Node]:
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


def with_its_defaults(graph: Graph, config: QConfig) -> QConfig:
    """Unchanged, unless the model has attention, and a last layer with an output for each token of its vocabulary."""
    if not (allows_groups(config) and any(isinstance(x, ops.BatchMatmul) for x in graph.nodes)):
        return config
    tables, hidden = _tables(graph), _before_layers(graph)
    last = [x for x in _dense_layers(graph) if x not in hidden and x.inputs[1].dims[0] > x.inputs[1].dims[1]]
    # Rounded just as its table is, a head needs no memory of its own.
    tied = [x for x in last if any(np.array_equal(x.inputs[1].value, table.value) for table in tables)]
    # A table of positions may have any layer's shape by chance, and is smaller than the vocabulary.
    vocabulary = max((table.dims for table in tables), default=None)
    if not tied and all(x.inputs[1].dims != vocabulary for x in last):
        return config
    own = tuple((glob.escape(x.name), tuple(_AS_A_TABLE.items())) for x in tied if for_layer(config, x.name) == config)
    size = _INPUT_GROUP * config.token_ranges if config.input_group_size is None else config.input_group_size
    return replace(config, input_group_size=size, layer_options=(*config.layer_options, *own))

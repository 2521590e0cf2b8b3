"""Wraps a causal language model of Hugging Face's `transformers`, so that its KV cache is inputs and outputs."""

from __future__ import annotations

import copy
import inspect
from typing import TYPE_CHECKING

from ..aliases import Untyped
from ..errors import QuantizationError, require
from . import pytorch

if TYPE_CHECKING:
    from onnx import ModelProto

_WRAPPED = "wrapped"
# PyTorch takes a size of 1 for a fixed one, and equal sizes for related ones.
_BATCH, _NEW, _SEEN = 2, 3, 5


def is_causal_model(module: Untyped) -> bool:
    generates = hasattr(module, "can_generate") and module.can_generate()
    return generates and module.main_input_name == "input_ids" and not module.config.is_encoder_decoder


def _with_cache_as_tensors(model: Untyped) -> Untyped:
    torch, transformers = require("torch"), require("transformers")
    keyword = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"

    def forward(self: Untyped, input_ids: Untyped, pasts: Untyped) -> list[Untyped]:
        # With no config, every layer keeps its whole past. The model's own masks apply any sliding window.
        cache = transformers.DynamicCache()
        for number, (keys, values) in enumerate(zip(pasts[::2], pasts[1::2], strict=True)):
            cache.update(keys, values, number)
            # `update` joins them to an empty tensor, after which a session couldn't append in place.
            cache.layers[number].keys, cache.layers[number].values = keys, values
        logits = getattr(self, _WRAPPED)(
            input_ids=input_ids, use_cache=True, return_dict=True, **{keyword: cache}
        ).logits
        return [logits, *(x for layer in cache.layers for x in (layer.keys, layer.values))]

    wrapper = type("Decoder", (torch.nn.Module,), {"forward": forward})()
    wrapper.add_module(_WRAPPED, model)
    return wrapper


def _example_pasts(model: Untyped, ids: Untyped) -> list[Untyped]:
    """Run the model once, since configs have many ways to state the sizes of its cache."""
    torch = require("torch")
    with pytorch.for_inference(model), torch.no_grad():
        results = model(input_ids=ids, use_cache=True, return_dict=True).values()
    layers = [layer for x in results for layer in getattr(x, "layers", ())]
    pasts: list[Untyped] = [getattr(layer, name, None) for layer in layers for name in ("keys", "values")]
    if not pasts or not all(isinstance(x, torch.Tensor) and x.ndim == 4 for x in pasts):
        raise QuantizationError(
            f"{type(model).__name__} doesn't keep keys and values for each layer. Wrap it in a module whose state is "
            "inputs and outputs, and give `example_inputs`."
        )
    return [torch.zeros(_BATCH, x.shape[1], _SEEN, x.shape[3]) for x in pasts]


def trace(model: Untyped) -> tuple[ModelProto, list[str]]:
    """Return the model, and the names of its outputs. Those of the cache are Optimum's."""
    torch = require("torch")
    if any(x.dtype != torch.float32 or x.device.type != "cpu" for x in model.parameters()):
        model = copy.deepcopy(model).to("cpu", torch.float32)
    ids = torch.zeros(_BATCH, _NEW, dtype=torch.long)
    pasts, shapes = _example_pasts(model, ids), torch.export.ShapesCollection()
    for x in (ids, *pasts):
        shapes[x] = dict.fromkeys((0, 1 if x is ids else 2), torch.export.Dim.AUTO)
    slots = [f"{layer}.{kind}" for layer in range(len(pasts) // 2) for kind in ("key", "value")]
    names = ["input_ids", *(f"past_key_values.{slot}" for slot in slots)]
    result, _ = pytorch.exported(_with_cache_as_tensors(model), (ids, pasts), {}, shapes, names)
    for node in result.graph.node:
        node.name = node.name.removeprefix(f"{_WRAPPED}.")
    pytorch.name_dynamic_axes(result, ())
    return result, ["logits", *(f"present.{slot}" for slot in slots)]

"""Implements `from_torch`."""

from __future__ import annotations

from collections.abc import Sequence

from ..compat import Module
from ..formats import output_names
from ..frontends import hugging_face, pytorch
from ..ir import Array
from .onnx import from_onnx


def from_torch(
    module: object, example_inputs: object = None, open_axes: Sequence[int] = (0,)
) -> tuple[Module, dict[str, Array]]:
    """Import a `torch.nn.Module`, as in `eval` mode, as `(mod, params)` in the installed TVM's dialect.

    `example_inputs` is a tensor, or a tuple or dict of `forward`'s arguments. `open_axes` of every input take any
    size. Layers, inputs and outputs keep their names. The weights are bound in `mod`, so `params` is empty.

    A causal language model of Hugging Face's needs no example. It takes `input_ids` and its KV cache, of any length.
    """
    if example_inputs is None and hugging_face.is_causal_model(module):
        model, names = hugging_face.trace(module)
    else:
        model, names = pytorch.trace(module, example_inputs, open_axes)
    mod, params = from_onnx(model)
    return output_names.attach(mod, names), params

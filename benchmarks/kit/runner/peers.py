"""The same networks and layers in PyTorch, with random weights: in float16, and as cuBLASLt's int8 product."""

from __future__ import annotations

import contextlib
import functools
import statistics
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

Tensor = Any
Function = Callable[[Tensor], Tensor]
_WARM_UP = 3
EAGER, FUSED = "eager", "fused"
_ATTENTIONS = {
    "fused, with FlashAttention": SDPBackend.FLASH_ATTENTION,
    "fused, with cuDNN's attention": SDPBackend.CUDNN_ATTENTION,
}


def forms_of(kind: str) -> list[str]:
    """The ways to run a kind of network, of which the quickest is the peer."""
    return [EAGER, *{"resnet": [FUSED], "dense": []}.get(kind, _ATTENTIONS)]


class Peers:
    """Each method gives a function that runs it once."""

    def __init__(self, form: str = EAGER, device: str = "cuda") -> None:
        self._form, self._device = form, device
        torch.backends.cudnn.benchmark = True

    def _random(self, *shape: int, scale: float = 1) -> Tensor:
        x = (scale * torch.randn(shape, device=self._device)).half()
        return x.contiguous(memory_format=torch.channels_last) if len(shape) == 4 else x

    def _conv(self, inputs: int, outputs: int, size: int, stride: int, has_relu: bool = True) -> Callable[..., Tensor]:
        """It may be given a residual, which it adds before its ReLU."""
        weight, bias = self._random(outputs, inputs, size, size, scale=inputs**-0.5 / size), self._random(outputs)
        window = [stride] * 2, [size // 2] * 2, [1, 1], 1

        def eager(x: Tensor, residual: Tensor = None) -> Tensor:
            y = functional.conv2d(x, weight, bias, *window)
            return (y if residual is None else y.add_(residual)).relu_() if has_relu else y

        def fused(x: Tensor, residual: Tensor = None) -> Tensor:
            if residual is None:
                return torch.cudnn_convolution_relu(x, weight, bias, *window)
            return torch.cudnn_convolution_add_relu(x, weight, residual, 1, bias, *window)

        return fused if has_relu and self._form != EAGER else eager

    def _dense_and_gelu(self, inputs: int, outputs: int) -> Function:
        weight, bias = self._random(outputs, inputs, scale=inputs**-0.5), self._random(outputs)
        if self._form == EAGER:
            return lambda x: functional.gelu(functional.linear(x, weight, bias))
        # This is cuBLASLt's epilogue.
        return lambda x: torch._addmm_activation(bias, x.flatten(0, 1), weight.t(), use_gelu=True).view(
            *x.shape[:2], -1
        )

    def _attention(self, query: Tensor, key: Tensor, value: Tensor, is_causal: bool = False) -> Tensor:
        """The operands are (batch, head, token, element), and the result is (batch, token, element)."""
        options = {"is_causal": is_causal, "enable_gqa": key.shape[1] < query.shape[1]}
        with sdpa_kernel(_ATTENTIONS[self._form]) if self._form in _ATTENTIONS else contextlib.nullcontext():
            return functional.scaled_dot_product_attention(query, key, value, **options).transpose(1, 2).flatten(2)

    def _dense(self, inputs: int, outputs: int) -> Function:
        weight = self._random(outputs, inputs, scale=inputs**-0.5)
        return functools.partial(functional.linear, weight=weight, bias=self._random(outputs))

    def _resnet(self, depths: Sequence[int], is_bottleneck: bool, width: int = 64, side: int = 224) -> Function:
        """With its batch norms folded."""
        stem, blocks, inputs = self._conv(3, width, 7, 2), [], width
        for stage, depth in enumerate(depths):
            for number in range(depth):
                inner, stride = width << stage, 2 if stage and not number else 1
                layers = [(inputs, inner, 3, stride), (inner, inner, 3, 1)]
                if is_bottleneck:
                    layers = [(inputs, inner, 1, 1), (inner, inner, 3, stride), (inner, 4 * inner, 1, 1)]
                outputs = layers[-1][1]
                shortcut = (
                    self._conv(inputs, outputs, 1, stride, has_relu=False) if (inputs, stride) != (outputs, 1) else None
                )
                blocks.append(([self._conv(*layer) for layer in layers], shortcut))
                inputs = outputs
        head = self._dense(inputs, 1000)

        def run(x: Tensor) -> Tensor:
            x = functional.max_pool2d(stem(x), 3, 2, 1)
            for (*convs, last), shortcut in blocks:
                y = functools.reduce(lambda y, conv: conv(y), convs, x)
                x = last(y, shortcut(x) if shortcut else x)
            return head(x.mean((2, 3)))

        return run

    def _transformer(self, layers: int, width: int, heads: int) -> Function:
        dense, scale = self._dense, self._random(width)
        blocks = [
            (
                dense(width, 3 * width),
                dense(width, width),
                self._dense_and_gelu(width, 4 * width),
                dense(4 * width, width),
            )
            for _ in range(layers)
        ]

        def run(x: Tensor) -> Tensor:
            for project, out, up, down in blocks:
                query, key, value = project(x).unflatten(2, (3, heads, -1)).permute(2, 0, 3, 1, 4)
                mixed = self._attention(query, key, value)
                x = functional.layer_norm(x + out(mixed), [width], scale, scale)
                x = functional.layer_norm(x + down(up(x)), [width], scale, scale)
            return x

        return run

    def _decoder(
        self, layers: int, width: int, heads: int, shared: int, hidden: int, words: int, seen: int
    ) -> Function:
        """It appends to a cache of `seen` positions in place, and gives the last token's logits."""
        depth, table, scale = width // heads, self._random(words, width, scale=0.3), self._random(width)
        sizes = [(width, width + 2 * shared * depth), (width, width), (width, 2 * hidden), (hidden, width)]
        blocks = [[self._dense(*size) for size in sizes] for _ in range(layers)]

        @functools.cache
        def caches(batch: int, length: int) -> list[Tensor]:
            return [self._random(batch, 2 * shared, seen + length, depth).contiguous() for _ in blocks]

        def run(ids: Tensor) -> Tensor:
            x = functional.embedding(ids, table)
            for (project, out, gated, down), cache in zip(blocks, caches(*ids.shape), strict=True):
                parts = project(functional.rms_norm(x, [width], scale)).unflatten(2, (-1, depth)).transpose(1, 2)
                cache[:, :, seen:] = parts[:, heads:]
                key, value = cache.chunk(2, 1)
                x = x + out(self._attention(parts[:, :heads], key, value, is_causal=not seen))
                gate, up = gated(functional.rms_norm(x, [width], scale)).chunk(2, -1)
                x = x + down(functional.silu(gate) * up)
            return functional.linear(functional.rms_norm(x[:, -1:], [width], scale), table)

        return run

    def network(self, peer: Mapping[str, Any], shape: Sequence[int]) -> Callable[[], Tensor]:
        kind, *arguments = peer.values()
        run = getattr(self, f"_{kind}")(*arguments)
        given = torch.randint(peer["words"], shape, device=self._device) if kind == "decoder" else self._random(*shape)
        return functools.partial(run, given)

    def float16(self, layer: Mapping[str, Any]) -> Callable[[], Tensor]:
        """With no bias, activation or residual."""
        weights, window = self._random(*layer["weights"]), layer["window"]
        if not window:
            return functools.partial(functional.linear, self._random(*layer["data"]), weights)
        batch, height, width, channels = layer["data"]
        options = window["strides"], window["padding"][:2], window["dilation"], window["groups"]
        return functools.partial(
            functional.conv2d, self._random(batch, channels, height, width), weights, None, *options
        )

    def int8(self, layer: Mapping[str, Any]) -> Callable[[], Tensor]:
        """The bare product of rows that are already gathered, in the next size that PyTorch takes."""
        rows, depth, channels = (-(-size // 8) * 8 for size in layer["product"])
        data, weights = (
            torch.randint(-127, 128, (count, depth), dtype=torch.int8, device=self._device)
            for count in (max(rows, 32), channels)
        )
        return functools.partial(torch._int_mm, data, weights.t())


def microseconds(run: Callable[[], Tensor], repeats: int) -> float:
    """As relayq's kernels are timed."""
    graph, times, (start, end) = torch.cuda.CUDAGraph(), [], (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(_WARM_UP):
            run()
    torch.cuda.synchronize()
    with torch.cuda.graph(graph):
        for _ in range(repeats):
            run()
    for _ in range(repeats):
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        times.append(1e3 * start.elapsed_time(end) / repeats)
    return statistics.median(times)

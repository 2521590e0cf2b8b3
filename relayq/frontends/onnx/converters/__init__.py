"""Has a converter for each ONNX op or family. Any other op with a function body in `onnx` is read by that."""

from . import (  # noqa: F401
    attention,
    blocks,
    control,
    elementwise,
    fused,
    indexing,
    integer_layers,
    noise,
    normalization,
    products,
    quantized,
    recurrent,
    reductions,
    resize,
    sampling,
    selection,
    sequences,
    shapes,
    spectra,
    windows,
)

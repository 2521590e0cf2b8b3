"""One micro-kernel for each instruction set."""

from .arm import DotProduct, MatrixMultiply
from .avx2 import Avx2, Avx512
from .base import MicroKernel, Weights
from .neon import Neon, Neon32
from .sse2 import Sse2
from .vnni import Avx512Vnni, AvxVnni

# Fastest first, each with the 32-bit lanes of its vectors.
MICRO_KERNELS = (
    *(Avx512Vnni(16), AvxVnni(8), Avx512(16), Avx2(8), Sse2(4)),
    *(MatrixMultiply(4), DotProduct(4), Neon(4), Neon32(4)),
)

__all__ = ["MICRO_KERNELS", "MicroKernel", "Weights"]

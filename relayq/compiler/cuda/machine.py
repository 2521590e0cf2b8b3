"""Describes the GPU that kernels are written for."""

from __future__ import annotations

import re
from dataclasses import dataclass

from ... import compat
from ...compat import Target, TargetOptions, cuda_compilers, gpu, llvm, tvm
from ...errors import QuantizationError
from ...runtime.host import capability_of, local_gpu, missing_for_cuda

_OLDEST = 61  # the first with dp4a
_TYPICAL_PROCESSORS = 80


@dataclass(frozen=True)
class Gpu:
    target: Target
    host: Target  # the CPU's target, for launches and for ops that TVM lowers
    capability: int  # 80 for sm_80
    processors: int  # streaming multiprocessors

    @property
    def copies_async(self) -> bool:
        return self.capability >= 80

    @property
    def has_tensor_cores(self) -> bool:
        """Tells whether it has `mma` in the shapes that the kernels use."""
        return self.capability >= 80

    @property
    def has_nan_extremes(self) -> bool:
        """Tells whether one instruction gives a maximum or minimum that keeps NaN."""
        return self.capability >= 80

    @property
    def shared_bytes(self) -> int:
        """The most for a block. A saved model runs on later GPUs too, and some of those have only 99 kB."""
        return 96 << 10 if self.capability >= 80 else gpu.STATIC_SHARED_BYTES

    @property
    def packs_bytes(self) -> bool:
        return self.capability >= 72


def require_compiler() -> None:
    """Raises an error that names what is missing, unless TVM can generate CUDA and a compiler is at hand."""
    if not gpu.can_generate_cuda():
        raise QuantizationError(
            "This TVM can't generate CUDA. Build it with USE_CUDA=ON, or use apache-tvm, which can."
        )
    cuda_compilers.require_one()
    cuda_compilers.default_to_nvcc()


def describe(options: TargetOptions) -> Gpu:
    """A target that names no `arch` means the thread's current GPU."""
    missing = missing_for_cuda()
    if not options.get("arch") and missing:
        require_compiler()
        raise QuantizationError(
            f'The GPU can\'t be detected, since this machine lacks {missing}. Name it, as in "cuda -arch=sm_80".'
        )
    arch = options.get("arch") or f"sm_{capability_of(local_gpu())}"
    number = re.fullmatch(r"sm_(\d+)[a-z]?", str(arch))
    if not number or int(number[1]) < _OLDEST:
        raise QuantizationError(f"relayq's CUDA kernels need an arch of sm_{_OLDEST} or later, but it is {arch!r}.")
    host = compat.target_options(options.get("host") or "llvm")
    # The host does little, so it gets no instructions that another machine might lack.
    plain_host = {"kind": "llvm", "mtriple": host.get("mtriple") or llvm.host_triple()}
    processors = _TYPICAL_PROCESSORS if missing else local_gpu().multi_processor_count
    targets = map(tvm.target.Target, ({"kind": "cuda", "arch": arch}, plain_host))
    return Gpu(next(targets), next(targets), int(number[1]), processors)

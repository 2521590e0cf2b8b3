"""llama.cpp as a peer. Its `llama-bench` must be on PATH, with `include` and `lib` beside that folder."""

from __future__ import annotations

import json
import os
import shutil
import subprocess
from pathlib import Path

import numpy as np

from relayq.ir import Array
from relayq.runtime.cores import default_threads


def ms(gguf: Path, prompt_length: int, new_tokens: int) -> tuple[float, float]:
    """Returns the time of a prompt, which gives only its last logits, and of each token after it."""
    command = ["llama-bench", "-m", gguf, "-t", default_threads(), "-r", 1, "-o", "json"]
    cases = ["-p", prompt_length, "-n", 0], ["-p", 0, "-n", new_tokens, "-d", prompt_length]
    runs = (subprocess.run(list(map(str, command + case)), check=True, capture_output=True).stdout for case in cases)
    prompt, tokens = (json.loads(output)[0]["avg_ns"] / 1e6 for output in runs)
    return prompt, tokens / new_tokens


def logits(gguf: Path, texts: Array, folder: Path) -> Array:
    """`texts` are (text, token). None of llama.cpp's programs takes tokens, so this compiles one into `folder`."""
    if (bench := shutil.which("llama-bench")) is None:
        raise SystemExit("--gguf needs llama.cpp's `llama-bench` on PATH.")
    if not (program := folder / "llama_cpp").exists():
        prefix, source = Path(bench).resolve().parents[1], Path(__file__).with_suffix(".c")
        flags = [f"-I{prefix}/include", f"-L{prefix}/lib", f"-Wl,-rpath,{prefix}/lib", "-lllama", "-lggml"]
        subprocess.run([os.environ.get("CC", "cc"), source, *flags, "-o", program], check=True)
    command, given = [str(program), str(gguf), str(texts.shape[1])], texts.astype("int32").tobytes()
    output = subprocess.run(command, input=given, check=True, capture_output=True).stdout
    return np.frombuffer(output, "float32").reshape(*texts.shape, -1)

"""Build relayq's CUDA kernels, check every result, and time each model, layer and tiling on the first GPU."""

from __future__ import annotations

import argparse
import importlib
import importlib.util
import json
import os
import shutil
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from ctypes import c_void_p
from pathlib import Path

import numpy as np

from .driver import Gpu
from .job import Job, Json

_FOLDER = Path(__file__).parent.parent
_ROW = "  {:<20} {:<16} {:>19} {:>9} {:>9} {:>9} {:>11} {:>11} {:>9}"
_HEADER = _ROW.format("step", "op", "product", "us", "float16", "int8", "tiling", "best", "its us")


def _kernels_of(job: Json, with_tilings: bool) -> Iterator[str]:
    for step in job["steps"]:
        tilings = step.get("layer", {}).get("tilings", []) if with_tilings else []
        yield from (launch["kernel"] for launch in (*step["launches"], *(tiling["launch"] for tiling in tilings)))


def _build(gpu: Gpu, files: dict[str, str]) -> dict[str, c_void_p]:
    """The module of each kernel, given its file. The options are those of `relayq.build`."""
    names = list(dict.fromkeys(files.values()))
    print(f"Compiling {len(files)} kernels for {gpu.name} (sm_{gpu.capability}, {gpu.processors} SMs).", flush=True)
    with tempfile.TemporaryDirectory() as folder, zipfile.ZipFile(_FOLDER / "kernels.zip") as sources:
        sources.extractall(folder, names)

        def compiled(name: str) -> bytes:
            command = ["nvcc", "--cubin", f"-arch=sm_{gpu.capability}", "-w", "-o", f"{name}.cubin", name]
            if (done := subprocess.run(command, cwd=folder, capture_output=True, text=True)).returncode:
                raise OSError(f"nvcc couldn't compile {name}: {done.stderr.strip()}")
            return Path(folder, f"{name}.cubin").read_bytes()

        with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
            modules = dict(zip(names, map(gpu.load, pool.map(compiled, names)), strict=True))
    return {kernel: modules[name] for kernel, name in files.items()}


def _peer_timer(repeats: int) -> Callable[..., dict[str, float]]:
    """It takes the name of a method of `Peers`, and its arguments, and gives the time of each form that runs."""
    if not (importlib.util.find_spec("torch") and importlib.import_module("torch").cuda.is_available()):
        print("There is no PyTorch for CUDA here, so relayq is timed alone.")
        return lambda *arguments: {}
    from . import peers

    def microseconds(method: str, *arguments: Json) -> dict[str, float]:
        times = {}
        for form in peers.forms_of(arguments[0]["kind"]) if method == "network" else [peers.EAGER]:
            try:
                times[form] = peers.microseconds(getattr(peers.Peers(form), method)(*arguments), repeats)
            except RuntimeError as error:  # cuBLASLt and cuDNN have no kernel for some sizes
                print(f"  PyTorch's {method}, {form}, failed: {str(error).splitlines()[0]}")
        return times

    return microseconds


def _tiling_name(tiling: Json) -> str:
    return "{rows}x{channels}/{splits}".format(**tiling)


def _row(step: Json) -> str:
    def figure(us: float | None) -> str:
        return "" if us is None else f"{us:.1f}"

    tilings = ["", "", ""]
    if step.get("tilings"):
        best = min(step["tilings"], key=lambda tiling: tiling["us"])
        tilings = [_tiling_name(step["tilings"][0]), _tiling_name(best), figure(best["us"])]
    times = (figure(step.get(key)) for key in ("us", "float16_us", "int8_us"))
    return _ROW.format(step["name"], step["op"], "x".join(map(str, step.get("product", ()))), *times, *tilings).rstrip()


def _time(job: Job, repeats: int, time_peer: Callable[..., dict[str, float]], mismatches: list[str]) -> Json:
    """A kernel that serves several steps is timed at the first."""
    described, us, steps, seen = job.described, job.microseconds(repeats), [], set[str]()
    mismatches += (f"after its CUDA graph, {words}" for words in job.mismatches())
    print(_HEADER)
    for number, step in enumerate(described["steps"]):
        if (kernel := step["launches"][0]["kernel"]) in seen:
            continue
        seen.add(kernel)
        steps.append(timed := job.time_step(number, repeats))
        if "layer" in step:
            timed |= {
                f"{peer}_us": min(time_peer(peer, step["layer"]).values(), default=None) for peer in ("float16", "int8")
            }
            wrong = (x for x in timed["tilings"] if x["mismatch"])
            mismatches += (f"{step['name']} in tiles of {_tiling_name(x)}: {x['mismatch']}" for x in wrong)
        print(_row(timed), flush=True)
    forms = time_peer("network", described["peer"], described["inputs"][0]["shape"])
    result = {"us": us, "float16_us": min(forms.values(), default=None), "float16_forms": forms, "steps": steps}
    if size := described.get("weight_bytes"):
        result |= {"weights_gb_per_s": size / us / 1e3, "copy_gb_per_s": job.gpu.bandwidth(repeats) / 1e3}
    return result


def _summary(results: Sequence[Json]) -> Iterator[str]:
    for result in (x for x in results if "us" in x):
        line, forms = (
            f"{result['name']}: {result['us']:.1f} us in {result['launches']} launches",
            result["float16_forms"],
        )
        if peer := result["float16_us"]:
            line += (
                f", {result['us'] / peer:.2f} of the {peer:.1f} us of PyTorch's float16 ({min(forms, key=forms.get)})"
            )
        if rate := result.get("weights_gb_per_s"):
            line += f", reading weights at {rate:.0f} GB/s, {rate / result['copy_gb_per_s']:.2f} of a copy's bandwidth"
        yield line
    wrong = [f"WRONG: {result['name']}, {words}" for result in results for words in result["mismatches"]]
    yield from wrong or [f"All {len(results)} jobs match."]


def _run(args: argparse.Namespace) -> list[Json]:
    kit, arrays = json.loads((_FOLDER / "kit.json").read_text()), np.load(_FOLDER / "tensors.npz")
    if not (jobs := [job for job in kit["jobs"] if args.only in job["name"]]):
        sys.exit(f"No job has {args.only!r} in its name. They are: {'; '.join(job['name'] for job in kit['jobs'])}.")
    if not shutil.which("nvcc"):
        sys.exit("The kit needs nvcc. Put the CUDA toolkit's `bin` on PATH.")
    if (gpu := Gpu()).capability < kit["capability"]:
        sys.exit(f"The kit is for sm_{kit['capability']} and later. Write one with `--arch sm_{gpu.capability}`.")
    modules = _build(gpu, {name: kit["files"][name] for job in jobs for name in _kernels_of(job, not args.check)})
    results, time_peer = list[Json](), None if args.check else _peer_timer(args.repeats)
    machine = {"gpu": gpu.name, "capability": gpu.capability, "processors": gpu.processors}
    for described in jobs:
        with Job(gpu, described, arrays, modules) as job:
            mismatches, launches = job.check(), sum(len(step["launches"]) for step in described["steps"])
            print(f"{described['name']}: {'; '.join(mismatches) or 'matches'}", flush=True)
            times = _time(job, args.repeats, time_peer, mismatches) if time_peer and described["peer"] else {}
        results.append({"name": described["name"], "launches": launches, "mismatches": mismatches, **times})
        # After each job, so that a run that is cut short leaves what it measured.
        draft = args.output.with_name(f"{args.output.name}.part")
        draft.write_text(json.dumps({**machine, "tiled_for": kit["processors"], "jobs": results}))
        draft.replace(args.output)
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", metavar="TEXT", help="run the jobs that have this in their name")
    parser.add_argument("--check", action="store_true", help="check the results, and time nothing")
    parser.add_argument("--repeats", type=int, default=15, help="in each CUDA graph, and of each (default: 15)")
    parser.add_argument("--output", type=Path, default=Path("results.json"), help="(default: results.json)")
    args = parser.parse_args()
    if args.repeats < 1:
        parser.error("--repeats must be 1 or more")
    try:
        results = _run(args)
    except OSError as error:
        sys.exit(
            f"{error}. The kit needs an NVIDIA GPU and its driver, an nvcc that knows it, and all of its own files."
        )
    print("", *_summary(results), sep="\n")
    sys.exit(any(result["mismatches"] for result in results))

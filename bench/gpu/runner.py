"""Check everything on a GPU, and then time it on random weights in Llama-3.1-8B's shape.

It exits with 1 if a part fails, 2 if there is no GPU, and 3 if all is correct but a target is missed.
"""

import argparse
import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil

from bench.gpu.shapes import Run

CHECKS = (
    "checkpoint",
    "llama",
    "server",
    "conformance",
    "gemma3",
    "fp8",
    "experts",
    "hybrid",
    "torch-fp8",
    "tensor-parallel",
)
# A stage's parts run in parallel, within its time limit. Time that earlier stages left unused is added to that.
STAGES = ((CHECKS, 190), (("engine",), 110), (("streams",), 110), (("generate",), 60))
PARTS = [part for parts, _ in STAGES for part in parts]
# The trial multiplies the time limits by this, since Triton's interpreter is slow.
TRIAL_PATIENCE = 10
ROOT = Path(__file__).parents[2]


def main(arguments=None):
    parser = argparse.ArgumentParser(prog="python -m bench.gpu", description=__doc__)
    parser.add_argument("--trial", action="store_true", help="run on the CPU in a tiny shape; timings mean nothing")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS, help="timings also run `checkpoint`")
    parser.add_argument("--out", type=Path, default=Path("gpu-results.json"), help="default: %(default)s")
    options = parser.parse_args(arguments)
    if not (machine := "a trial on the CPU" if options.trial else describe_gpus()):
        print("torch finds no GPU, so nothing was checked or timed: --trial tries this command itself", file=sys.stderr)
        return 2
    print(machine, flush=True)
    wanted = {*options.parts, *(["checkpoint"] if set(options.parts) - set(CHECKS) else [])}
    results, deadline = {}, time.monotonic()
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(max(1, os.cpu_count() // 2)) as pool:
        run = Run("cpu" if options.trial else "cuda", Path(folder))
        for parts, seconds in STAGES:
            deadline += seconds * (TRIAL_PATIENCE if run.trial else 1)
            running = {part: pool.submit(run_part, part, run, deadline) for part in parts if part in wanted}
            for part, future in running.items():
                results[part] = future.result()
                print(describe(part, results[part]), flush=True)
                options.out.write_text(json.dumps({"machine": machine, "parts": results}, indent=2) + "\n")
    print(f"the results are in {options.out}")
    outcomes = {result["outcome"] for result in results.values()}
    return 1 if "failed" in outcomes else 3 if "missed" in outcomes and not run.trial else 0


def describe_gpus():
    import torch

    if not torch.cuda.is_available():
        return None
    return f"{torch.cuda.device_count()} x {torch.cuda.get_device_name()}, torch {torch.__version__}"


def command_for(part, run):
    return [sys.executable, "-m", "bench.gpu.part", part, run.device, str(run.folder)]


def run_part(part, run, deadline):
    """Run a part in its own process, so that a hang or an unrecoverable CUDA fault fails only that part."""
    began, log = time.monotonic(), run.folder / f"{part}.log"
    env = os.environ | {"HF_HUB_OFFLINE": "1", "TRITON_INTERPRET": str(int(run.trial))}
    with log.open("w") as output:
        process = subprocess.Popen(command_for(part, run), stdout=output, stderr=output, cwd=ROOT, env=env)
    try:
        cause = f"its process ended with {process.wait(max(0, deadline - began))}"
    except subprocess.TimeoutExpired:
        cause = "it ran out of time"
        # Kill the children one by one, because a server has its own process group.
        for each in [*psutil.Process(process.pid).children(recursive=True), process]:
            with contextlib.suppress(psutil.NoSuchProcess):
                each.kill()
        process.wait()
    path = run.result_of(part)
    result = json.loads(path.read_text()) if path.exists() else {"outcome": "failed", "cause": cause}
    if result["outcome"] == "failed":
        result["log"] = log.read_text(errors="replace").splitlines()[-40:]
    return result | {"seconds": round(time.monotonic() - began)}


def describe(part, result):
    head = f"{part}: {result['outcome']} in {result['seconds']} s"
    figures = [f"  {name}: {value:.5g}" for name, value in result.get("figures", {}).items()]
    return "\n".join([f"{head}: {result['cause']}" if "cause" in result else head, *figures])

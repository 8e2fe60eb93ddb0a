"""Install this clone into the virtual environment that runs the script. `make run` and `make install` call it.

    python scripts/install.py without-torch|torch|dev

uv does the installing, because pip takes minutes to unpack torch. Nothing is installed yet when this runs, so it
imports only the standard library.
"""

from __future__ import annotations

import ast
import os
import shutil
import subprocess
import sys
from pathlib import Path

PIP = [sys.executable, "-m", "pip", "--disable-pip-version-check"]
# The pins must suit the oldest Python, and the pinned numpy has no wheels from 3.15 on.
PINS = ["--constraint", "constraints.txt"] if sys.version_info < (3, 15) else []
CPU_TORCH = ["--torch-backend", "cpu"]
# How long PyTorch's index has to answer. A firewall that drops packets would otherwise cost a minute of retries.
PROBE_SECONDS = 5
# The device files of NVIDIA's and AMD's drivers, and of a GPU under WSL.
GPU_DEVICES = ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg")
# uv reads none of pip's settings. These say how to reach a mirror, so they are passed on.
UV_VARIABLES = {
    "index-url": "UV_DEFAULT_INDEX",
    "extra-index-url": "UV_INDEX",
    "trusted-host": "UV_INSECURE_HOST",
    "cert": "SSL_CERT_FILE",
    "proxy": "ALL_PROXY",
}


def main(part: str) -> None:
    os.chdir(Path(__file__).resolve().parents[1])
    subprocess.run([*PIP, "install", "--quiet", *PINS, "uv"], check=True)
    for name, value in uv_variables(subprocess.check_output([*PIP, "config", "list"], text=True)).items():
        os.environ.setdefault(name, value)
    if part == "without-torch":
        subprocess.run(uv_pip("install", "--excludes", "/dev/stdin", "--editable", "."), input=b"torch", check=True)
    else:
        install_cpu_torch()
        # For torch alone, naming the clone would reinstall it, under a server that may be running from it.
        subprocess.run(uv_pip("install", *{"torch": ["torch"], "dev": ["--editable", ".[dev]"]}[part]), check=True)


def uv_pip(command: str, *words: str) -> list[str]:
    # Only wheels are taken, so a dependency that has none fails at once, by name, and starts no compiler.
    options = ["--python", sys.executable, "--only-binary", ":all:", "--no-binary", "stopline", *PINS]
    return [sys.executable, "-m", "uv", "pip", command, *options, *words]


def uv_variables(pip_config: str) -> dict[str, str]:
    """Translate the output of `pip config list`, whose lines are like `global.index-url='...'`."""
    settings = dict(line.split("=", 1) for line in pip_config.splitlines())
    # As in pip, a later section wins.
    return {
        variable: " ".join(ast.literal_eval(settings[key]).split())
        for section in ("global", "install", ":env:")
        for option, variable in UV_VARIABLES.items()
        if (key := f"{section}.{option}") in settings
    }


def has_gpu_driver() -> bool:
    return any(map(os.path.exists, GPU_DEVICES)) or bool(shutil.which("nvidia-smi"))


def install_cpu_torch() -> None:
    """Take torch's CPU build, unless there is a GPU, the user chose a build, or PyTorch's index does not have it.

    The default build for Linux brings 4 GB of CUDA libraries. Only torch is installed this way, so that triton, which
    the tests need, still comes from the usual index.
    """
    if os.environ.get("UV_TORCH_BACKEND") or has_gpu_driver():
        return
    probe = uv_pip("compile", "--no-deps", *CPU_TORCH, "-")
    once = os.environ | {"UV_HTTP_RETRIES": "0"}
    try:
        subprocess.run(probe, input=b"torch", env=once, capture_output=True, timeout=PROBE_SECONDS, check=True)
    except subprocess.SubprocessError:
        print("PyTorch's index did not give torch's CPU build, so the larger CUDA build is used", file=sys.stderr)
    else:
        subprocess.run(uv_pip("install", *CPU_TORCH, "torch"), check=True)


if __name__ == "__main__":
    # pip or uv has already said what went wrong.
    try:
        main(*sys.argv[1:])
    except subprocess.CalledProcessError as error:
        sys.exit(error.returncode)
    except KeyboardInterrupt:
        sys.exit(130)

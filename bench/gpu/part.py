"""`python -m bench.gpu.part PART DEVICE FOLDER`: run one part, and leave its result in the folder."""

import json
import sys
import traceback
from functools import partial
from pathlib import Path

from bench.gpu import baseline, engine_alone, kernels, servers, streams
from bench.gpu.shapes import Run, Skipped

# Each part takes the `Run` and a dict to put its figures in, and may return the targets that it missed.
PARTS = {
    "checkpoint": baseline.write_checkpoint,
    **{name: partial(kernels.check, name) for name in kernels.MODELS},
    "torch-fp8": kernels.check_fp8_on_torch,
    "server": servers.check_server,
    "conformance": servers.check_conformance,
    "hybrid": servers.check_hybrid,
    "tensor-parallel": servers.check_tensor_parallel,
    "engine": engine_alone.time_engine,
    "streams": streams.time_streams,
    "generate": baseline.time_generate,
}


def main(part, device, folder):
    run, figures = Run(device, Path(folder)), {}
    try:
        missed = PARTS[part](run, figures)
        result = {"outcome": "missed", "cause": "; ".join(missed)} if missed else {"outcome": "passed"}
    except Skipped as reason:
        result = {"outcome": "skipped", "cause": str(reason)}
    except Exception as error:
        traceback.print_exc()
        words = " ".join([f"{type(error).__name__}:", *str(error).split(), *getattr(error, "__notes__", ())])
        result = {"outcome": "failed", "cause": words[:400]}
    run.result_of(part).write_text(json.dumps(result | {"figures": figures}))


if __name__ == "__main__":
    main(*sys.argv[1:])

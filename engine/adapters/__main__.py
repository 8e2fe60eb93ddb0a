"""`python -m engine.adapters ADAPTER [MODEL [TOKEN...]]` checks an adapter for the front end, in a subprocess.

A refusal is one line on stdout, with exit status 1. Without a model, only the adapter's config and header are read.
With one, stdout is JSON: the merged model's vocabulary size, the loader's warnings, and for each given token whether
the adapter trains its row of the output head and how many other rows are nearly the same.
"""

from __future__ import annotations

import json
import sys
from pathlib import Path

import numpy as np

from engine.adapters import merge_adapter
from engine.adapters.config import read_config
from engine.adapters.merged import slices
from engine.adapters.saved import list_adapter
from engine.backend import CannotServe
from engine.checkpoint import open_checkpoint
from engine.weights.stored import TensorSource

# Two rows are alike if their distance is less than this share of a row's norm. For scale: SmolLM2-135M's end-of-turn
# token is 0.014 from its nearest neighbour in the base model, and 0.14 in the instruct model.
ALIKE = 0.05


def count_alike(head: TensorSource, token: int) -> int:
    """How many other tokens have nearly the same row in the output head.

    This detects an untrained token: tokens that were never a label get the same gradients, and so similar rows.
    """
    row = head.floats(token, token + 1)
    near = ALIKE * np.linalg.norm(row)
    return sum(int((np.linalg.norm(rows - row, axis=1) <= near).sum()) for rows in slices(head)) - 1


def main(adapter: str, model: str | None = None, *tokens: str) -> int:
    news: list[str] = []
    try:
        read_config(Path(adapter))
        list_adapter(Path(adapter))
        if model is None:
            return 0
        merge = merge_adapter(open_checkpoint(Path(model)), Path(adapter), news.append)
    except CannotServe as refusal:
        print(refusal)
        return 1
    size = merge.head.shape[0]
    rows = [(token, merge.trains(token), count_alike(merge.head, token)) for token in map(int, tokens) if token < size]
    print(json.dumps({"size": size, "notes": [line.removeprefix("warning: ") for line in news], "rows": rows}))
    return 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))

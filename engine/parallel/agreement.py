"""Checks that all ranks have the same model, options and versions. Otherwise their sums would be silently wrong."""

from __future__ import annotations

import hashlib
import json
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path

from engine.adapters import adapter_digest
from engine.backend import CannotServe
from engine.checkpoint import Checkpoint
from engine.options import Options
from engine.ranks import Ranks

# Options that may differ between ranks, or that only the leader uses.
_MAY_DIFFER = ("path", "adapter", "device", "threads", "short_steps")


def require_same_release(release: str, ranks: Ranks) -> None:
    """Call this before any other collective, because another release may make different ones."""
    libraries = {name: version(name).partition("+")[0] for name in ("torch", "transformers")}
    _require_same({f"version of {name}": each for name, each in ({"stopline": release} | libraries).items()}, ranks)


def require_same_model(options: Options, weights: Checkpoint, on_cpu: bool, ranks: Ranks) -> None:
    facts = {
        "kind of device": "cpu" if on_cpu else "cuda",
        "checkpoint": weights.digest().hex()[:16],
        "config.json": hashlib.sha256(json.dumps(weights.config, sort_keys=True).encode()).hexdigest()[:16],
        "--adapter": adapter_digest(Path(options.adapter)) if options.adapter else None,
    }
    flags = {"--" + name.replace("_", "-"): each for name, each in asdict(options).items() if name not in _MAY_DIFFER}
    _require_same(facts | flags, ranks)


def _require_same(own: dict[str, object], ranks: Ranks) -> None:
    first, *others = ranks.gather(own)
    for rank, facts in enumerate(others, 1):
        for name, value in first.items():
            if facts.get(name) != value:
                raise CannotServe(
                    f"the ranks differ in their {name}, which is {value} on rank 0 and {facts.get(name)} on "
                    f"rank {rank}: start them all alike"
                )

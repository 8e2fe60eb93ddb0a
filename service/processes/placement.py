"""Decides which tensor-parallel ranks this server starts: all of them, or the one that torchrun's variables name."""

from __future__ import annotations

import argparse
from collections.abc import Mapping
from dataclasses import dataclass

from service.errors import CannotStart
from service.settings import Settings, whole_number


@dataclass(frozen=True, slots=True)
class Placement:
    rank: int
    size: int
    local_rank: int
    address: str
    port: int
    # Whether torchrun already serves torch.distributed's rendezvous store on `port`.
    has_store: bool = False


def read_placement(settings: Settings, environment: Mapping[str, str]) -> Placement | None:
    """This server's rank, or None if it starts them all. Raises `CannotStart`.

    Without --tensor-parallel the variables are ignored, since they may be meant for another program.
    """
    size = settings.tensor_parallel
    given = {name: text.strip() for name, text in environment.items() if text.strip()}
    if size == 1 or not given.keys() & {"RANK", "WORLD_SIZE"} or given.get("WORLD_SIZE") == "1":
        return None
    if missing := [name for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT") if name not in given]:
        way_out = "set it, or unset RANK and WORLD_SIZE to start all ranks on this host"
        raise CannotStart(f"a rank that is started by itself needs {missing[0]}: {way_out}")

    def number(name: str, least: int, most: int) -> int:
        try:
            return whole_number(least, most)(given.get(name, "0"))
        except argparse.ArgumentTypeError as error:
            raise CannotStart(f"{name}: {error}") from None

    if given["WORLD_SIZE"] != str(size):
        raise CannotStart(f"WORLD_SIZE is {given['WORLD_SIZE']} but --tensor-parallel is {size}: make them equal")
    return Placement(
        number("RANK", 0, size - 1),
        size,
        number("LOCAL_RANK", 0, size - 1),
        given["MASTER_ADDR"].strip("[]"),
        number("MASTER_PORT", 1, 65535),
        given.get("TORCHELASTIC_USE_AGENT_STORE") == "True",
    )

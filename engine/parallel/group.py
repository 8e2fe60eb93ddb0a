"""`Ranks` for several processes.

All-reduces use torch.distributed, and everything else the connections in `peers.py`.
"""

from __future__ import annotations

import os
import socket
import time
from datetime import timedelta
from pathlib import Path
from typing import Any

import psutil
import torch
import torch.distributed as dist
from torch import Tensor

from engine.backend import CannotServe
from engine.parallel.meeting import Place, is_loopback, meet
from engine.parallel.peers import Peers
from engine.ranks import Ranks

# Only a last resort: heartbeats detect a lost rank, and --step-timeout detects a step that hangs.
COLLECTIVE_TIMEOUT = timedelta(minutes=30)


class Group(Ranks):
    def __init__(self, place: Place, peers: Peers) -> None:
        """Blocks until all ranks have joined."""
        self.rank, self.size, self.local_rank, self.peers = place.rank, place.size, place.local_rank, peers
        self._store, self._address = meet(place, peers)
        self._on_one_host = is_loopback(place.address)
        host, cores = _host(), sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []
        everyone = self.gather([host, cores])
        self.sharing_memory = sum(other == host for other, _ in everyone)
        self.sharing_cores = everyone.count([host, cores])

    def use_device(self, device: str) -> None:
        if interface := _interface_of(self._address):
            # By default Gloo uses the hostname's address, which may be public, or unreachable for the other ranks.
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
            if self._on_one_host:
                os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = interface
        library, gpu = ("gloo", None) if device == "cpu" else ("nccl", torch.device(device))
        try:
            dist.init_process_group(
                library, None, COLLECTIVE_TIMEOUT, self.size, self.rank, store=self._store, device_id=gpu
            )
            # This also makes NCCL's buffers, which must come before free memory is measured or a graph is recorded.
            total = self.sum(torch.full((1 << 16,), self.rank + 1.0, device=device))
        except (RuntimeError, ValueError) as error:
            cause = str(error).strip().partition("\n")[0][:300]
            way_out = f"check that they reach each other's ports, or set {library.upper()}_SOCKET_IFNAME"
            raise CannotServe(f"{library} cannot connect the ranks ({cause}): {way_out}") from error
        if not (total == self.size * (self.size + 1) / 2).all():
            raise CannotServe(f"{library} gives wrong sums between these devices: check the driver and their links")

    def sum(self, tensor: Tensor) -> Tensor:
        try:
            dist.all_reduce(tensor)
        except RuntimeError:
            # If a rank was lost, wait for `Peers` to notice, which ends this process with a better message.
            time.sleep(1)
            raise
        return tensor

    def gather(self, value: Any) -> list[Any]:
        if self.rank:
            self.peers.send(value)
            return list(self.peers.receive()[0])
        values = [value, *self.peers.receive()]
        self.peers.send(values)
        return values


def _host() -> str:
    """An id for this machine or container. Containers count separately, since each has its own memory limit."""
    boot = Path("/proc/sys/kernel/random/boot_id")
    return socket.gethostname() + (boot.read_text() if boot.exists() else "")


def _interface_of(address: str) -> str | None:
    wanted = "127.0.0.1" if is_loopback(address) else address
    found = (name for name, own in psutil.net_if_addrs().items() if any(each.address == wanted for each in own))
    return next(found, None)

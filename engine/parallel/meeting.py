"""Rendezvous: the leader publishes its port in torch's store at MASTER_ADDR and MASTER_PORT, and the others connect."""

from __future__ import annotations

import ipaddress
import os
import secrets
import socket
import struct
import threading
from dataclasses import dataclass
from datetime import timedelta

from torch.distributed import DistError, PrefixStore, Store, TCPStore  # type: ignore[attr-defined]

from engine.backend import CannotServe
from engine.parallel.peers import Peers

# Long, because another host may still be downloading the model.
JOIN_SECONDS = 900
# A rank's first message: a random word from the store, which tells it from a port scan, then its rank and the size.
_GREETING = struct.Struct("!16sII")


@dataclass(frozen=True, slots=True)
class Place:
    """This rank's position in the group, and where the group meets."""

    rank: int
    size: int
    # Which of its host's GPUs it takes.
    local_rank: int
    address: str
    port: int
    # Whether torchrun already runs a store at that port. If not, the leader does, on the socket `listener` if given.
    has_store: bool = False
    listener: int | None = None


def meet(place: Place, peers: Peers) -> tuple[Store, str]:
    """Connect `peers`. Returns the store, and the address by which the others reach this rank."""
    where = f"{place.address}:{place.port}"
    late = f"not all {place.size} ranks came to {where} within {JOIN_SECONDS} s: check MASTER_ADDR and their logs"
    timer = threading.Timer(JOIN_SECONDS, peers.fail, [late])
    timer.daemon = True
    timer.start()
    try:
        store = _open_store(place)
        return store, _greet(place, store, peers) if place.rank else _welcome(place, store, peers)
    except (OSError, DistError) as error:
        cause = getattr(error, "strerror", None) or str(error).partition("\n")[0]
        raise CannotServe(f"the ranks cannot meet at {where} ({cause}): check MASTER_ADDR and MASTER_PORT") from error
    finally:
        timer.cancel()


def is_loopback(address: str) -> bool:
    try:
        return ipaddress.ip_address(address).is_loopback
    except ValueError:
        return address == "localhost"


def _open_store(place: Place) -> Store:
    hosts = place.rank == 0 and not place.has_store
    # Make the socket here, because the store would listen on every interface even when all ranks are on one host.
    listener = (place.listener or _listen(place.address, place.port).detach()) if hosts else None
    # The leader's name may be slow to appear in DNS.
    address = "localhost" if hosts and not is_loopback(place.address) else place.address
    patience = timedelta(seconds=2 * JOIN_SECONDS)
    store = TCPStore(address, place.port, None, hosts, patience, False, master_listen_fd=listener)
    # torchrun's store outlives a restart of the ranks, so each attempt has its own prefix.
    return PrefixStore(f"stopline/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)


def _listen(address: str, port: int) -> socket.socket:
    if is_loopback(address):
        return socket.create_server((address, port), family=socket.AF_INET6 if ":" in address else socket.AF_INET)
    if socket.has_dualstack_ipv6():
        return socket.create_server(("::", port), family=socket.AF_INET6, dualstack_ipv6=True)
    return socket.create_server(("", port))


def _welcome(place: Place, store: Store, peers: Peers) -> str:
    word = secrets.token_hex(8)
    addresses: list[str] = []
    with _listen(place.address, 0) as listener:
        store.set("leader", f"{listener.getsockname()[1]} {word}")
        while len(addresses) < place.size - 1:
            connection, _ = listener.accept()
            connection.settimeout(10)
            try:
                with connection.makefile("rb", buffering=0) as stream:
                    said, rank, size = _GREETING.unpack(stream.read(_GREETING.size))
            except (OSError, struct.error):
                said = b""
            if said != word.encode():
                connection.close()
                continue
            if size != place.size or rank in peers:
                cause = f"has a WORLD_SIZE of {size}, not {place.size}" if size != place.size else "was started twice"
                peers.add(-1, connection)
                raise CannotServe(f"rank {rank} {cause}: give each its own RANK, and all one WORLD_SIZE")
            addresses.append(connection.getsockname()[0].removeprefix("::ffff:"))
            peers.add(rank, connection)
    return min(addresses, key=is_loopback)


def _greet(place: Place, store: Store, peers: Peers) -> str:
    port, word = store.get("leader").split()
    connection = socket.create_connection((place.address, int(port)), timeout=30)
    connection.sendall(_GREETING.pack(word, place.rank, place.size))
    peers.add(0, connection)
    return str(connection.getsockname()[0])

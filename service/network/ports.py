"""Listening sockets."""

from __future__ import annotations

import socket

from service.errors import CannotStart


def address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def listen(flag: str, host: str, port: int) -> socket.socket:
    """Open a listening socket, or raise a `CannotStart` that names `flag`."""
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family, backlog=2048, dualstack_ipv6=host == "::")
    except (OSError, ValueError) as error:
        cause = str(getattr(error, "strerror", None) or error).partition(" (while")[0].lower()
        raise CannotStart(
            f"cannot listen on {address(host, port)} ({cause}): choose another {flag} or --host"
        ) from None

"""The server's certificate, checked once at start-up for both gRPC and HTTP."""

from __future__ import annotations

import ssl
from dataclasses import dataclass
from pathlib import Path

import grpc

from service.decoding import decode_text
from service.errors import CannotStart
from service.settings import Settings


@dataclass(frozen=True)
class Tls:
    for_grpc: grpc.ServerCredentials
    for_http: ssl.SSLContext


def read_tls(settings: Settings) -> Tls | None:
    """None if TLS is off. Raises `CannotStart`."""
    if not (settings.tls_cert or settings.tls_key or settings.tls_client_ca):
        return None
    if not (settings.tls_cert and settings.tls_key):
        raise CannotStart("TLS needs both --tls-cert and --tls-key")
    chain, key = _read("--tls-cert", settings.tls_cert), _read("--tls-key", settings.tls_key)
    authorities = _read("--tls-client-ca", settings.tls_client_ca) if settings.tls_client_ca else None
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    # Offering HTTP/2 would move every client that has it to one connection, and so behind a Service to one replica.
    context.set_alpn_protocols(["http/1.1"])
    try:
        # With a password given, OpenSSL refuses an encrypted key instead of asking the terminal for one.
        context.load_cert_chain(settings.tls_cert, settings.tls_key, password=b"")
    except ssl.SSLError as error:
        fault = "the key is not that certificate's" if error.reason == "KEY_VALUES_MISMATCH" else "give unencrypted PEM"
        raise CannotStart(f"--tls-cert and --tls-key are not a usable pair: {fault}") from None
    if authorities is not None:
        try:
            context.load_verify_locations(settings.tls_client_ca)
        except ssl.SSLError:
            raise CannotStart(f"--tls-client-ca: {settings.tls_client_ca} holds no PEM certificate") from None
        context.verify_mode = ssl.CERT_REQUIRED
    return Tls(grpc.ssl_server_credentials([(key, chain)], authorities, authorities is not None), context)


def _read(flag: str, path: Path) -> bytes:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise CannotStart(f"{flag}: cannot read {path}: {error.strerror}") from None
    if b"-----BEGIN" not in data:
        raise CannotStart(f"{flag}: {path} is not PEM saved as ASCII: it has no -----BEGIN line")
    # gRPC is given the text again as bytes, without any byte order mark.
    return decode_text(data, "replace").encode()

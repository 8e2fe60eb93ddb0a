"""HTTP requests as a caller with no SDK makes them."""

import http.client
import json
import socket
from typing import NamedTuple

import openai

from tests.running import PATIENCE

COMPLETIONS, CHATS = "/v1/completions", "/v1/chat/completions"


class Reply(NamedTuple):
    status: int
    headers: dict
    body: bytes

    @property
    def json(self):
        return json.loads(self.body)

    @property
    def events(self):
        *parts, rest = self.body.decode("ascii").split("\n\n")
        assert (rest, {part[:6] for part in parts}) == ("", {"data: "})
        return [part[6:] if part == "data: [DONE]" else json.loads(part[6:]) for part in parts]


def begin(server, path, body, method="POST", headers=None, port=None):
    connection = http.client.HTTPConnection("127.0.0.1", port or server.http_port, timeout=PATIENCE)
    connection.request(method, path, json.dumps(body) if isinstance(body, dict) else body, headers or {})
    return connection


def read(response):
    return Reply(response.status, dict(response.getheaders()), response.read())


def ask(server, path, body=None, **options):
    connection = begin(server, path, body, **options)
    try:
        return read(connection.getresponse())
    finally:
        connection.close()


def raw(server, head, body=b""):
    """A socket with a small window, on which a request has been begun."""
    connection = socket.socket()
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    connection.settimeout(PATIENCE)
    connection.connect(("127.0.0.1", server.http_port))
    connection.sendall(f"POST {COMPLETIONS} HTTP/1.1\r\nHost: a\r\n{head}\r\n\r\n".encode() + body)
    return connection


def sdk(server, key="none"):
    return openai.OpenAI(base_url=f"http://127.0.0.1:{server.http_port}/v1", api_key=key, max_retries=0)

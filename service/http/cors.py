"""CORS: the headers that let a web page from an origin in `--cors-origins` read replies. Cookies are never allowed."""

from __future__ import annotations

import re
from collections.abc import Collection

from service.http.errors import Refusal
from service.http.exchange import Exchange
from stopping.errors import excerpt

# The SDKs read these for their retries, and for a request's id.
EXPOSED = "x-request-id, request-id, retry-after, retry-after-ms, www-authenticate"
# The longest that Chromium remembers a preflight.
PREFLIGHT_SECONDS = 7200
_HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)


class Cors:
    def __init__(self, origins: Collection[str]) -> None:
        self._origins = frozenset(origins)

    def headers(self, exchange: Exchange) -> dict[str, str]:
        """The headers to add to any response to this request."""
        if not self._origins:
            return {}
        # Sent even if the origin is absent or not listed, or a cache could serve that reply to an allowed page.
        headers = {"vary": "origin"}
        if allowed := self._allowed(exchange):
            headers |= {"access-control-allow-origin": allowed, "access-control-expose-headers": EXPOSED}
        return headers

    def is_preflight(self, exchange: Exchange) -> bool:
        asks = "origin" in exchange.headers and "access-control-request-method" in exchange.headers
        return bool(self._origins) and exchange.method == "OPTIONS" and asks

    async def answer_preflight(self, exchange: Exchange) -> None:
        """A preflight needs no token, as browsers send none. Any path passes, so that the page can read a 404."""
        if not self._allowed(exchange):
            cause = f"the origin {excerpt(exchange.headers['origin'])} is not allowed: add it to --cors-origins"
            raise Refusal(cause, 403, "origin_not_allowed")
        # Allow whatever is asked for. The SDKs' headers change with their versions, and `*` excludes `authorization`.
        asked = _HEADER_NAME.findall(exchange.headers.get("access-control-request-headers", ""))
        headers = {
            "access-control-allow-methods": "GET, POST",
            "access-control-allow-headers": ", ".join(asked),
            "access-control-max-age": str(PREFLIGHT_SECONDS),
            "vary": "origin, access-control-request-headers",
        }
        await exchange.respond(200, "text/plain", b"", headers)

    def _allowed(self, exchange: Exchange) -> str | None:
        origin = exchange.headers.get("origin")
        return "*" if "*" in self._origins else origin if origin in self._origins else None

"""The one error that this library raises for a caller's mistake."""


class InvalidRequest(ValueError):
    """A request that cannot be served as asked. The message names the field, the value and the way out."""


def excerpt(text: str, most: int = 60) -> str:
    """A caller's text, quoted and cut to a size that fits in an error message."""
    return repr(text) if len(text) <= most else f"{text[:most]!r}..."

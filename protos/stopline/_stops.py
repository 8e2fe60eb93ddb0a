"""Detects a common mistake: protobuf reads a bare string as a list, so `stop_strings="END"` is three stops."""

from __future__ import annotations

from collections.abc import Iterator

from stopline.v1 import generation_pb2 as pb

# The marks that end a line, a sentence or a clause.
_USUAL_STOPS = frozenset("\n\r\t.!?,;:…。！？，、；：")


def find_split_stops(stopping: pb.Stopping) -> Iterator[tuple[str, str]]:
    """For each field that looks like one stop split into characters: its path, and the warning's text after the path.

    This is a guess, since the message does not record the mistake. Few callers mean a list of single characters
    other than the usual stops, and none lists the same character twice.
    """
    for name in ("stop_strings", "stop_patterns"):
        stops = getattr(stopping, name)
        if len(stops) > 1 and all(len(stop) == 1 for stop in stops):
            whole = "".join(stops)
            if len(set(whole)) < len(whole) or not _USUAL_STOPS.issuperset(whole):
                meant = f"if the one stop {whole[:60]!r} was meant, put it in a list"
                yield f"stopping.{name}", f" is {len(stops)} stops of one character each: {meant}"

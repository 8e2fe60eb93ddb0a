"""`Translation` collects a `Start`, field names and warnings while one request's JSON is read."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from service.http.options import landing_warnings, option_name
from service.http.protocol import AcceptedChoice
from stopline.v1 import generation_pb2 as pb

_NAMES = {
    "stopping.include_stop": "include_stop_str_in_output",
    "chat.enable_thinking": "chat_template_kwargs.enable_thinking",
    "tools.definitions": "tools",
    "tools.choice": "tool_choice",
    "tools.only": "tool_choice",
}


@dataclass(slots=True)
class Translation:
    # Everything but the input, which may differ between the choices.
    rules: pb.Start = field(default_factory=pb.Start)
    # The caller's names for paths in a Start, where they are not the options' own.
    names: dict[str, str] = field(default_factory=dict)
    # About fields that were accepted and do nothing. They already have the caller's names.
    warnings: list[str] = field(default_factory=list)
    # The texts of which the answer must be one, if the format is such a list.
    labels: tuple[str, ...] = ()
    # The request's `land`, if it has one.
    land: bool | None = None

    def name_of(self, path: str) -> str:
        """The caller's name for a path in the `Start`.

        The longest match in `names` wins. The name of a list, or of an item, also applies to everything in it.
        """
        first_list = path.find("[") % (len(path) + 1)
        # Only 200 characters are searched: no named path is longer, and the rest may be a caller's text.
        inner = [boundary.start() for boundary in re.finditer(r"[.\[]", path[:200]) if boundary.start() >= first_list]
        for end in (len(path), *reversed(inner)):
            if name := self.names.get(path[:end]) or _NAMES.get(path[:end]):
                return name + path[end:]
        return re.sub(r"^chat\.template_kwargs\b", "chat_template_kwargs", option_name(path))

    def warned(self, choices: Sequence[AcceptedChoice]) -> list[AcceptedChoice]:
        """The choices, with the translation's warnings ahead of their own."""
        own = [*self.warnings, *landing_warnings(self.land, choices[0].request.rules)]
        return [replace(choice, warnings=[*own, *choice.warnings]) for choice in choices]

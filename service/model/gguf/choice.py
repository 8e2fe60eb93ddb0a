"""Which of a repository's or a folder's GGUF files the operator means, going by their names."""

from __future__ import annotations

import re
from collections.abc import Iterable
from pathlib import PurePosixPath

from service.errors import CannotStart

_ENDING = re.compile(r"(-\d{5}-of-\d{5})?\.gguf$", re.IGNORECASE)
_TYPE = re.compile(r"(?<![a-z0-9])(UD-)?([IT]?Q\d\w*|(BF|FP?)(16|32)|(MX|NV)FP4\w*)(?![a-z0-9])", re.IGNORECASE)
_MOST_LISTED = 40

# Each model's files in order, by its path without the shard's number and the ending.
Models = dict[str, list[str]]


def group_models(names: Iterable[str]) -> Models:
    """`names` are paths from the top of the repository or folder."""
    models: Models = {}
    whole: Models = {}
    for name in sorted(names):
        if (ending := _ENDING.search(name)) and not _is_accessory(stem := name[: ending.start()]):
            (models if ending[1] else whole).setdefault(stem, []).append(name)
    # Some repositories have a model both whole and in shards.
    return dict(sorted((models | whole).items()))


def is_shard(name: str) -> bool:
    return bool((ending := _ENDING.search(name)) and ending[1])


def choose(models: Models, source: str, wanted: str | None) -> list[str]:
    """The files of the one model that has the type or the name `wanted`. Raises `CannotStart`."""
    if not models:
        raise CannotStart(f"--model {source}:{wanted}: there is no GGUF model in {source}: drop :{wanted}")
    found = list(models) if wanted is None else _matching(models, wanted)
    if len(found) == 1:
        return models[found[0]]
    if wanted is None:
        raise CannotStart(f"--model {source} has several GGUF models: {how_to_choose(models, source)}")
    if not found:
        raise CannotStart(f"--model {source} has no {wanted}: {how_to_choose(models, source)}")
    raise CannotStart(f"--model {source} has several of {wanted}: {how_to_choose(models, source, found)}")


def how_to_choose(models: Models, source: str, among: Iterable[str] | None = None) -> str:
    choices = [_shortest_name(models, stem) for stem in among or models]
    more = f" and {len(choices) - _MOST_LISTED} more" if choices[_MOST_LISTED:] else ""
    others = f", or after the colon one of {', '.join(choices[1:_MOST_LISTED])}{more}" if choices[1:] else ""
    return f"give {source}:{choices[0]}{others}"


def _matching(models: Models, wanted: str) -> list[str]:
    if _ENDING.search(wanted):
        name = _ENDING.sub("", wanted)
        ways = (
            [stem for stem in models if stem == name],
            [stem for stem in models if name.lower() in (stem.lower(), PurePosixPath(stem).name.lower())],
        )
    else:
        # "UD-" marks another mix of types, which serves only if the plain one is missing.
        ways = (
            [stem for stem in models if _type_of(stem) == wanted.upper()],
            [stem for stem in models if _type_of(stem) == f"UD-{wanted.upper()}"],
        )
    return ways[0] or ways[1]


def _type_of(stem: str) -> str | None:
    """The last quantization type in a file name. The model's own name may have one too: Model-BF16-Q4_K_M."""
    return next((found[0].upper() for found in reversed([*_TYPE.finditer(stem)])), None)


def _shortest_name(models: Models, stem: str) -> str:
    kind = _type_of(stem)
    return kind if kind and _matching(models, kind) == [stem] else models[stem][0]


def _is_accessory(stem: str) -> bool:
    """Whether a GGUF file is not a model: an image projector, an importance matrix, or macOS's `._` metadata."""
    name = PurePosixPath(stem).name.lower()
    return "mmproj" in name or name.startswith("._") or ("imatrix" in name and not _type_of(stem))

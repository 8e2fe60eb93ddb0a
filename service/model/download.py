"""Resolves `--model` and `--adapter` to a folder or a GGUF file on disk, downloading from the hub if needed."""

from __future__ import annotations

import contextlib
import glob
import logging
import os
import re
from pathlib import Path

from service.errors import CannotStart
from service.model.asking import ask_engine
from service.model.checkpoint import read_json
from service.model.gguf.choice import Models, choose, group_models, how_to_choose, is_shard
from service.model.tokenizer import has_tokenizer

log = logging.getLogger("stopline")

_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_HUB_LINK = re.compile(
    r"(https?://)?(hf|huggingface)\.co/(?P<name>[^/?]+/[^/?]+)(/(blob|resolve)/(?P<revision>[^/]+)/(?P<file>[^?]+))?"
)
ADAPTER_CONFIG, _ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_WEIGHTS, _INDEX = "model.safetensors", "model.safetensors.index.json"
_FILES = ["*.json", "*.jinja", "merges.txt", "vocab.txt", "*.model"]
# From a repository's subfolders, only chat templates are downloaded.
_IN_FOLDERS = [f"*/*.{ending}" for ending in ("json", "txt", "model", "py")]


def find_model(model: str, revision: str | None, trust_remote_code: bool) -> Path:
    """The model's folder or GGUF file. Raises `CannotStart`."""
    source, wanted = _split(model)
    path = Path(os.path.expanduser(source))
    if os.path.exists(path):
        if revision:
            kind = "folder" if path.is_dir() else "file"
            raise CannotStart(f"--revision is for hub models, but {source} is a {kind}: drop it")
        found = _find_in_folder(path, source, wanted) if path.is_dir() else _check_file(path, model, wanted)
        return _as_shard(found).absolute()
    _refuse_link(model)
    if not _HUB_NAME.fullmatch(source) or (source.lower().endswith(".gguf") and os.path.isdir(path.parent)):
        raise CannotStart(_why_absent(model, path))
    log.info("fetching %s", model)
    try:
        return _fetch_gguf(source, revision, wanted) if wanted else _fetch_folder(source, revision, trust_remote_code)
    except CannotStart:
        raise
    except Exception as error:
        raise _not_given(f"--model {model}", error) from None


def find_adapter(adapter: str, revision: str | None) -> Path:
    """The adapter's folder. Raises `CannotStart`."""
    folder = Path(os.path.expanduser(adapter))
    if not os.path.exists(folder) and is_hub_name(adapter):
        log.info("fetching %s", adapter)
        try:
            folder = _snapshot(adapter, revision, [*_FILES, _ADAPTER_WEIGHTS])
        except Exception as error:
            raise _not_given(f"--adapter {adapter}", error) from None
    if not os.path.isfile(folder / ADAPTER_CONFIG):
        raise CannotStart(f"--adapter {adapter} has no {ADAPTER_CONFIG}: give the folder that peft saved, or its name")
    return folder.absolute()


def is_hub_name(name: str) -> bool:
    return bool(_HUB_NAME.fullmatch(name))


def names_gguf(model: str) -> bool:
    return bool(_split(model)[1]) or os.path.isfile(os.path.expanduser(model))


def has_weights(folder: Path) -> bool:
    """Whether the folder has a full model's weights, and not just an adapter's."""
    return (folder / _WEIGHTS).exists() or (folder / _INDEX).exists()


def _not_given(what: str, error: Exception) -> CannotStart:
    return CannotStart(f"{what} is not a folder, and the hub did not give it: {' '.join(str(error).split())[:200]}")


def _split(model: str) -> tuple[str, str | None]:
    """Split `SOURCE:WANTED` into a repository or path, and the quantization type or file name, if there is one."""
    source, _, wanted = model.rpartition(":")
    return (source, wanted) if source and wanted and not os.path.exists(os.path.expanduser(model)) else (model, None)


def _refuse_link(model: str) -> None:
    if link := _HUB_LINK.match(model):
        file = f":{link['file']}" if (link["file"] or "").lower().endswith(".gguf") else ""
        revision = "" if link["revision"] in (None, "main") else f" --revision {link['revision']}"
        raise CannotStart(f"--model {model} is a link: give {link['name']}{file}{revision}")
    if "://" in model:
        raise CannotStart(f"--model {model} is a link: download the model, and give its path")


def _why_absent(model: str, path: Path) -> str:
    try:
        os.stat(path)
    except PermissionError as error:
        return f"--model {model} cannot be read: {error.strerror}"
    except OSError:
        pass
    return f"--model {model}: there is no such {'file' if '.gguf' in model.lower() else 'folder'}"


def _as_shard(path: Path) -> Path:
    """Follow symlinks only until a shard's name, from which the other shards' names are derived.

    In the hub's cache that name is itself a link, to a file that is named by its hash.
    """
    target = path
    while target.is_symlink() and not is_shard(target.name):
        target = target.parent / target.readlink()
    return target if is_shard(target.name) else path


def _check_file(file: Path, model: str, wanted: str | None) -> Path:
    if wanted:
        raise CannotStart(f"--model {model}: {file} is already one file: drop :{wanted}")
    # Accept the extension, so that a damaged file gets a proper error, or the magic bytes, since Ollama's files have no
    # extension.
    with contextlib.suppress(OSError):
        if file.is_file() and (file.suffix.lower() == ".gguf" or _opening(file) == b"GGUF"):
            return file
    way_out = "give a GGUF file, or the folder that holds config.json and the safetensors"
    raise CannotStart(f"--model {model} is a file, but not GGUF: {way_out}")


def _opening(file: Path) -> bytes:
    with file.open("rb") as stream:
        return stream.read(4)


def _find_in_folder(folder: Path, source: str, wanted: str | None) -> Path:
    if not wanted and _has_safetensors(folder):
        return folder
    # Unless a type is asked for, a subfolder is more likely to be another model's.
    models = _models_in(folder, "*", "*/*") if wanted else _models_in(folder, "*")
    if not wanted and not models:
        return folder
    file = folder / choose(models, source, wanted)[0]
    if not os.path.isfile(file):
        raise CannotStart(f"--model {source}: {file} is not a file, or is a link to one that is gone")
    log.info("using %s", file)
    return file


def _fetch_folder(repository: str, revision: str | None, trust_remote_code: bool) -> Path:
    """The small files come first, so that a model that cannot be served costs no download of its weights."""
    folder = _snapshot(repository, revision, [*_FILES, "*.py"] if trust_remote_code else _FILES)
    if not has_weights(folder) and not _offers(repository, folder, _WEIGHTS):
        if (folder / ADAPTER_CONFIG).is_file():
            return _snapshot(repository, folder.name, [_ADAPTER_WEIGHTS])
        if models := _list_models(repository, revision)[0]:
            raise CannotStart(f"--model {repository} has only GGUF files: {how_to_choose(models, repository)}")
    weights = _weight_files(folder)
    if not all((folder / name).is_file() for name in weights):
        read_json(folder / "config.json", required=True)
        if not has_tokenizer(folder):
            raise CannotStart(f"--model {repository} has no tokenizer: download it, and add one to its folder")
        ask_engine("engine.checkpoint", folder / "config.json", *(["--trust-remote-code"] if trust_remote_code else []))
    # The folder is named for its commit, so the weights are those of the config that was checked.
    return _snapshot(repository, folder.name, [*map(glob.escape, {_WEIGHTS, *weights})])


def _snapshot(repository: str, revision: str | None, patterns: list[str]) -> Path:
    import huggingface_hub

    found = huggingface_hub.snapshot_download(
        repository, revision=revision, allow_patterns=patterns, ignore_patterns=_IN_FOLDERS
    )
    return Path(str(found))


def _weight_files(folder: Path) -> list[str]:
    """Shards may have any name, and a repository may hold the same weights again under others."""
    if (folder / _WEIGHTS).is_file() or not isinstance(shards := read_json(folder / _INDEX).get("weight_map"), dict):
        return [_WEIGHTS]
    return sorted({name for name in map(str, shards.values()) if name.endswith(".safetensors")})


def _offers(repository: str, snapshot: Path, name: str) -> bool:
    import huggingface_hub

    try:
        return name in huggingface_hub.list_repo_files(repository, revision=snapshot.name)
    except Exception:
        # Offline, the cache is all that there is.
        return False


def _fetch_gguf(repository: str, revision: str | None, wanted: str) -> Path:
    import huggingface_hub

    models, failure = _list_models(repository, revision)
    try:
        names = choose(models, repository, wanted)
    except CannotStart:
        # The cache cannot tell what the repository has.
        if failure:
            raise failure from None
        raise
    found = huggingface_hub.snapshot_download(
        repository, revision=revision, allow_patterns=[*map(glob.escape, names)], local_files_only=bool(failure)
    )
    return Path(str(found)) / names[0]


def _list_models(repository: str, revision: str | None) -> tuple[Models, Exception | None]:
    """The repository's GGUF models. If the hub cannot be reached, the cached ones and the hub's error."""
    import huggingface_hub

    try:
        return group_models(huggingface_hub.list_repo_files(repository, revision=revision)), None
    except Exception as failure:
        try:
            cached = huggingface_hub.snapshot_download(
                repository, revision=revision, ignore_patterns="*", local_files_only=True
            )
        except OSError:
            return {}, failure
        return _models_in(Path(str(cached)), "**/*"), failure


def _models_in(folder: Path, *patterns: str) -> Models:
    return group_models(path.relative_to(folder).as_posix() for pattern in patterns for path in folder.glob(pattern))


def _has_safetensors(folder: Path) -> bool:
    return any(folder.glob("*.safetensors*"))

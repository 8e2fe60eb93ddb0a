"""From a name to one GGUF model's files: on disk, on the hub, and in its cache."""

import os
import re

import huggingface_hub
import pytest
from huggingface_hub import constants

from engine.models.gguf import read_gguf
from service.errors import CannotStart
from service.model.download import find_model
from service.model.gguf.choice import choose, group_models
from tests.gguf_files import convert
from tests.service.model.mock_hub import mock_hub, use_hub

SHARDS = ["Q8_0/M-Q8_0-00001-of-00002.gguf", "Q8_0/M-Q8_0-00002-of-00002.gguf"]
NAMES = [
    *SHARDS,
    "M-Q4_K_M.gguf",
    "M-UD-Q4_K_M.gguf",
    "M-UD-Q4_K_XL.gguf",
    "M-IQ4_NL.gguf",
    "M-Q4_0_4_4.gguf",
    "M-BF16.gguf",
    "M-F32-Q6_K.gguf",
    "mmproj-M-F16.gguf",
    "M.imatrix.gguf",
    "m.q2_k.GGUF",
    "m_q3_k_s.gguf",
    "m_q3_k_s-00001-of-00002.gguf",
    "IQ2_M/model.gguf",
    "A-Q5_0.gguf",
    "B[1]-Q5_0.gguf",
    "README.md",
]


def find(model, revision=None):
    return find_model(str(model), revision, False)


@pytest.mark.parametrize(
    ("wanted", "files"),
    [
        ("q4_k_m", ["M-Q4_K_M.gguf"]),
        ("UD-Q4_K_M", ["M-UD-Q4_K_M.gguf"]),
        ("Q4_K_XL", ["M-UD-Q4_K_XL.gguf"]),
        ("Q2_K", ["m.q2_k.GGUF"]),
        ("Q3_K_S", ["m_q3_k_s.gguf"]),
        ("Q6_K", ["M-F32-Q6_K.gguf"]),
        ("IQ2_M", ["IQ2_M/model.gguf"]),
        ("Q8_0", SHARDS),
        (SHARDS[1], SHARDS),
        ("m-q8_0.gguf", SHARDS),
        ("A-Q5_0.gguf", ["A-Q5_0.gguf"]),
    ],
)
def test_a_type_or_a_name_chooses_one_models_files(wanted, files):
    assert choose(group_models(NAMES), "some/model", wanted) == files


@pytest.mark.parametrize("wanted", ["Q4_K", "K_M", "F16", "F32", "Q4_NL", "Q4_0", "mmproj-M-F16.gguf", "M", None])
def test_no_part_of_a_type_matches_and_each_listed_choice_works(wanted):
    models = group_models(NAMES)
    with pytest.raises(CannotStart) as raised:
        choose(models, "some/model", wanted)
    listed = re.split(", or after the colon one of |, ", str(raised.value).partition("give some/model:")[2])
    assert [choose(models, "some/model", choice) for choice in listed] == list(models.values())
    assert not re.search("mmproj|imatrix", " ".join(listed))


def test_a_file_is_known_by_its_ending_or_its_first_bytes(tmp_path):
    for name, content in {"damaged.GGUF": b"", "sha256-1f": b"GGUF", "a:b.gguf": b""}.items():
        (tmp_path / name).write_bytes(content)
        assert find(tmp_path / name) == tmp_path / name
    with pytest.raises(CannotStart, match="no such file"):
        find(tmp_path / "missing.gguf")
    with pytest.raises(CannotStart, match="drop :Q4_0"):
        find(tmp_path / "damaged.GGUF:Q4_0")
    with pytest.raises(CannotStart, match="--revision"):
        find(tmp_path / "damaged.GGUF", "main")


def test_a_folder_gives_its_one_gguf_model_or_says_how_to_choose(tmp_path):
    for name in ("M-Q4_0.gguf", "._M-Q4_0.gguf", "mmproj-F16.gguf", "config.json"):
        (tmp_path / name).touch()
    assert find(tmp_path) == tmp_path / "M-Q4_0.gguf"
    (tmp_path / "M-Q8_0.gguf").touch()
    with pytest.raises(CannotStart, match=f"several GGUF models: give {tmp_path}:Q4_0, .* Q8_0"):
        find(tmp_path)
    (tmp_path / "model.safetensors").touch()
    assert find(tmp_path) == tmp_path
    assert find(f"{tmp_path}:q8_0") == tmp_path / "M-Q8_0.gguf"


@pytest.fixture
def hub(tmp_path, monkeypatch):
    revisions = {"main": {name: name.encode() for name in NAMES}, "old": {"M-Q4_K_M.gguf": b"old"}}
    with mock_hub(revisions) as server:
        use_hub(server, tmp_path / "cache", monkeypatch)
        yield server


def test_only_the_chosen_file_is_fetched_from_the_chosen_revision(hub):
    assert find("some/model:q4_k_m").read_bytes() == b"M-Q4_K_M.gguf"
    assert find("some/model:Q4_K_M", "old").read_bytes() == b"old"
    assert find("some/model:B[1]-Q5_0.gguf").name == "B[1]-Q5_0.gguf"
    assert hub.fetched == ["M-Q4_K_M.gguf", "M-Q4_K_M.gguf", "B[1]-Q5_0.gguf"]


def test_shards_load_through_the_caches_links_and_again_offline(hub, tiny_llama, tmp_path, monkeypatch):
    (tmp_path / "Q8_0").mkdir()
    convert(tiny_llama, tmp_path / "Q8_0/M-Q8_0.gguf", "Q8_0", shards=2)
    hub.revisions["main"] |= {name: (tmp_path / name).read_bytes() for name in SHARDS}
    first = find("some/model:Q8_0")
    assert first.is_symlink()
    assert len(read_gguf(first).spec.layers) == 2
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert find("some/model:Q8_0") == first
    with pytest.raises(CannotStart, match=r"hub did not give it.*offline"):
        find("some/model:Q4_K_M")
    assert sorted(hub.fetched) == SHARDS


@pytest.mark.parametrize(
    ("model", "revision", "cause"),
    [
        ("some/model", "old", "has only GGUF files: give some/model:Q4_K_M$"),
        ("some/model:Q8_0", "old", "has no Q8_0: give some/model:Q4_K_M$"),
        ("some/model:Q5_0", None, r"several of Q5_0: give some/model:A-Q5_0.gguf, .* B\[1\]-Q5_0.gguf$"),
        ("some/model:Q8_0", "missing", "the hub did not give it"),
        ("other/model:Q8_0", None, "the hub did not give it"),
    ],
)
def test_an_unclear_name_fetches_nothing_and_says_what_to_give(hub, model, revision, cause):
    with pytest.raises(CannotStart, match=cause):
        find(model, revision)
    assert not hub.fetched


@pytest.mark.parametrize(
    ("given", "meant"),
    [
        ("hf.co/owner/repo:Q4_K_M", "owner/repo:Q4_K_M"),
        ("https://huggingface.co/owner/repo", "owner/repo"),
        ("https://huggingface.co/owner/repo/resolve/main/Q8/m.gguf?download=true", "owner/repo:Q8/m.gguf"),
        ("https://huggingface.co/owner/repo/blob/v2/m.gguf", "owner/repo:m.gguf --revision v2"),
        ("https://example.invalid/m.gguf", "its path"),
    ],
)
def test_a_link_is_refused_with_the_name_to_give_and_the_hub_is_not_asked(given, meant, monkeypatch):
    monkeypatch.setattr(huggingface_hub, "list_repo_files", None)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", None)
    with pytest.raises(CannotStart, match=f"is a link: .*give {re.escape(meant)}$"):
        find(given)


@pytest.mark.parametrize("name", ["~no-such-user/m.gguf", f"/{'a' * 300}/m.gguf", "/absent/a:b/m.gguf"])
def test_a_path_that_leads_nowhere_is_one_line(name):
    with pytest.raises(CannotStart, match="no such file"):
        find(name)


def test_a_folder_that_may_not_be_entered_is_not_called_missing(tmp_path, monkeypatch):
    stat = os.stat

    def guarded(path, **options):
        if "private" in str(path):
            raise PermissionError(13, "Permission denied")
        return stat(path, **options)

    monkeypatch.setattr(os, "stat", guarded)
    with pytest.raises(CannotStart, match="cannot be read: Permission denied"):
        find(tmp_path / "private" / "m.gguf")


def test_a_broken_link_in_a_folder_is_named(tmp_path):
    (tmp_path / "m.gguf").symlink_to(tmp_path / "gone")
    with pytest.raises(CannotStart, match=r"m\.gguf is not a file, or is a link to one that is gone"):
        find(tmp_path)


def test_a_link_to_a_shard_leads_to_the_name_by_which_the_others_are_found(tmp_path):
    (tmp_path / "blob").touch()
    (shard := tmp_path / "m-00001-of-00002.gguf").symlink_to("blob")
    (tmp_path / "current.gguf").symlink_to(shard.name)
    assert find(tmp_path / "current.gguf") == find(shard) == shard

"""Maps the module names in a LoRA adapter to a checkpoint's tensor names.

An adapter uses the names that the model had in memory, which depend on its wrapper and on transformers' version.
"""

from __future__ import annotations

import re
from dataclasses import dataclass

from engine.weights.stored import Tensors

# In memory, transformers fuses a layer's experts into these two parameters. A checkpoint may instead store each
# expert's matrices separately, under one of the listed sets of names, in the order in which they are stacked.
FUSED_EXPERTS = {"gate_up_proj": (("gate_proj", "up_proj"), ("w1", "w3")), "down_proj": (("down_proj",), ("w2",))}
# The model types whose projections are stored as [input][output].
INPUT_FIRST = ("gpt2", "gpt-sw3", "openai-gpt")

_WRAPPERS = re.compile(r"^((model|language_model|text_model|llm|transformer)\.)+")
_EMBEDDING = re.compile(
    r"(decoder\.|gpt_neox\.)?(embed_tokens|wte|embed_in|word_embeddings|tok_embeddings|embeddings?)\.weight"
)
_HEAD = "lm_head.weight"
_LAYER = re.compile(r"\.(\d+)\.")


def _plain(name: str) -> str:
    name = _WRAPPERS.sub("", name).replace(".block_sparse_moe.", ".mlp.")
    return re.sub(r"^embed_out\.", "lm_head.", name)


def layer_of(name: str) -> int | None:
    return int(found[1]) if (found := _LAYER.search(name)) else None


@dataclass(frozen=True, slots=True)
class Tables:
    """The names of the embedding and the output head. If they are tied, the checkpoint may store only one."""

    embedding: str
    head: str

    @property
    def head_bias(self) -> str:
        return self.head.removesuffix("weight") + "bias"


class Names:
    """Finds a checkpoint's tensors by an adapter's names for them, whatever prefixes either has."""

    def __init__(self, tensors: Tensors) -> None:
        self._own = {_plain(name): name for name in tensors}
        embeddings = (own for plain, own in self._own.items() if _EMBEDDING.fullmatch(plain))
        embedding = next(embeddings, "model.embed_tokens.weight")
        self.tables = Tables(embedding, self._own.get(_HEAD, _HEAD))
        self._own |= {_plain(embedding): embedding, _HEAD: self.tables.head}

    def find(self, name: str) -> str | None:
        return self._own.get(_plain(name))

    def experts(self, module: str, parameter: str) -> list[list[str]]:
        """For each expert, the names of its matrices within a fused parameter.

        Empty if they are not stored separately.
        """
        for parts in FUSED_EXPERTS[parameter]:
            found: list[list[str]] = []
            while all(names := [self.find(f"{module}.{len(found)}.{part}.weight") or "" for part in parts]):
                found.append(names)
            if found:
                return found
        return []

"""Matches each of an adapter's tensors to a checkpoint's, so that the merged model computes what peft does."""

from __future__ import annotations

from dataclasses import replace

from engine.adapters.config import MERGE_IT, LoraConfig
from engine.adapters.experts import is_of_experts, merge_experts
from engine.adapters.merged import LowRank, Rescaled, Shifted, WithRows
from engine.adapters.saved import Saved, Update
from engine.backend import CannotServe, Floats
from engine.checkpoint import Checkpoint
from engine.models import unread
from engine.models.adapted import INPUT_FIRST, Names
from engine.weights.stored import StoredTensor, TensorSource

_OTHER_BASE = "give the model that it was trained on"
_SAVE_TABLES = "save the adapter with save_embedding_layers=True"


class Merge:
    """A checkpoint with an adapter applied. The constructor raises `CannotServe` if the adapter does not fit."""

    def __init__(self, base: Checkpoint, config: LoraConfig, saved: Saved) -> None:
        self._base, self._config, self._names = base, config, Names(base.tensors)
        self.tables = self._names.tables
        embedding, head = self._pair = self.tables.embedding, self.tables.head
        self._tensors: dict[str, TensorSource] = dict(base.tensors)
        if not (held := [self._tensors[name] for name in self._pair if name in self._tensors]):
            raise CannotServe(f"the model's embedding has an unknown name, so it takes no adapter: {MERGE_IT}")
        self._tied = len(held) == 1 or bool(base.config.get("tie_word_embeddings"))
        self._tensors |= {embedding: held[0], head: held[-1]}
        self._before = dict(self._tensors)
        # The adapter's tensors for parts that text generation does not use, such as an image encoder.
        self.unused: list[str] = []
        # Which rows of the head training could change: all of them, or those of these tokens.
        self._head_trained, self._head_tokens = False, set[int]()

        originals = self._replace(saved.originals)
        for name, other in (self._pair, (head, embedding)):
            if self._tied and name in originals and other not in originals:
                self._tensors[other] = self._tensors[name]
        untrained_head = self._tensors[head]
        self._replace(saved.copies)
        self._replace_rows(saved.token_rows)
        with_rows = self._tensors[head]
        of_experts = []
        for update in saved.updates:
            if is_of_experts(update, self._tensors, self._names):
                of_experts.append(update)
            else:
                self._update(update)
        self._tensors |= merge_experts(of_experts, config, self._tensors, self._names)
        if self._tied and config.ensure_weight_tying and self._tensors[head] is untrained_head:
            self._tensors[head] = self._tensors[embedding]
        self._head_trained = self._tensors[head] is not (with_rows if self._head_tokens else untrained_head)
        if (rows := self._tensors[embedding].shape[0]) != (head_rows := self._tensors[head].shape[0]):
            raise CannotServe(
                f"with the adapter the embedding has {rows} tokens but the head has {head_rows}: train with both in "
                "modules_to_save, since peft saves only the one that it adapts"
            )

    @property
    def head(self) -> TensorSource:
        return self._tensors[self.tables.head]

    def trains(self, token: int) -> bool:
        """Whether training could change the token's row in the head."""
        return self._head_trained or token in self._head_tokens

    def changed(self) -> list[str]:
        return [name for name, tensor in self._tensors.items() if tensor is not self._before[name]]

    def passed_over(self) -> list[str]:
        """The model's matrices that the adapter's config targets, but for which the adapter has no tensors."""
        same = (name for name, tensor in self._base.tensors.items() if self._tensors[name] is tensor)
        matrices = (name for name in same if name.endswith(".weight") and len(self._tensors[name].shape) == 2)
        listed = (name for name in matrices if self._config.lists(name.removesuffix(".weight")))
        return unread.needed(listed, {}, self._base.config)

    def checkpoint(self) -> Checkpoint:
        tensors, config = dict(self._tensors), self._base.config
        embedding, head = self._pair
        if all(tensors[name] is self._before[name] for name in self._pair):
            return replace(self._base, tensors={name: tensors[name] for name in self._base.tensors})
        changes = {"vocab_size": self.head.shape[0], "tie_word_embeddings": tensors[head] is tensors[embedding]}
        if changes["tie_word_embeddings"]:
            del tensors[head]
        if isinstance(text := config.get("text_config"), dict):
            config = config | {"text_config": text | changes}
        return replace(self._base, tensors=tensors, config=config | changes)

    def _find(self, name: str) -> str | None:
        if found := self._names.find(name):
            return found
        if unread.needed([name], {}, self._base.config):
            raise CannotServe(f"the adapter changes {name}, which the model does not have: {_OTHER_BASE}")
        self.unused.append(name)
        return None

    def _replace(self, whole: dict[str, StoredTensor]) -> set[str]:
        found = {name: tensor for given, tensor in whole.items() if (name := self._find(given))}
        for name, tensor in found.items():
            # An embedding or head may have more rows than the base's, if tokens were added.
            fixed = slice(1 if name in (*self._pair, self.tables.head_bias) else 0, None)
            if tensor.shape[fixed] != (shape := self._tensors[name].shape)[fixed]:
                raise CannotServe(f"{name} is {tensor.shape} in the adapter but {shape} in the model: {_OTHER_BASE}")
        self._tensors |= found
        return set(found)

    def _replace_rows(self, by_module: dict[str, Floats]) -> None:
        embedding, head = self._pair
        found = {
            name: (self._config.tokens(module), rows)
            for module, rows in by_module.items()
            if (name := self._find(f"{module}.weight"))
        }
        shares = self._tied and embedding in found and head not in found
        if shares and self._tensors[head] is not self._tensors[embedding]:
            found[head], shares = found[embedding], False
        for name, (tokens, rows) in found.items():
            table = self._tensors[name]
            if rows.shape != (len(tokens), *table.shape[1:]):
                raise CannotServe(
                    f"the adapter has {rows.shape} for the {len(tokens)} trainable_token_indices of {name}, which is "
                    f"{table.shape}: {_OTHER_BASE}"
                )
            added = {token for token in tokens if token >= table.shape[0]}
            if added and max(added) >= table.shape[0] + len(added):
                raise CannotServe(f"the adapter adds token {max(added)} but not every one before it: {_SAVE_TABLES}")
            self._tensors[name] = WithRows(table, tokens, rows)
        if shares:
            self._tensors[head] = self._tensors[embedding]
        if shares or head in found:
            self._head_tokens = set(found[embedding if shares else head][0])

    def _update(self, update: Update) -> None:
        module, config = update.module, self._config
        if not (name := self._find(f"{module}.weight")):
            return
        if config.targets_parameter(f"{module}.weight"):
            module += ".weight"
        elif config.lists(module) is False and name not in self._pair:
            raise CannotServe(f"the adapter changes {module}, which its config does not target: correct the config")
        base, rank, scale = self._tensors[name], config.rank(module), config.scale(module)
        if (len(update.a), update.b.shape[1]) != (rank, rank):
            raise CannotServe(f"{module} has rank {len(update.a)} but its config says {rank}: correct the config")
        input_first = update.of_embedding or (
            self._base.config.get("model_type") in INPUT_FIRST and name != self.tables.head
        )
        left, right = (update.a.T, update.b.T * scale) if input_first else (update.b * scale, update.a)
        if (shape := (len(left), right.shape[1])) != base.shape:
            way_out = _SAVE_TABLES if name in self._pair and shape[1:] == base.shape[1:] else _OTHER_BASE
            raise CannotServe(f"{name} is {shape} in the adapter but {base.shape} in the model: {way_out}")
        if any(each is not None and each.shape != (len(update.b),) for each in (update.lengths, update.bias)):
            raise CannotServe(f"the adapter's tensors for {module} differ in their outputs: save it again")
        merged = LowRank(base, left, right)
        self._tensors[name] = merged if update.lengths is None else Rescaled(merged, update.lengths, input_first)
        if update.bias is not None:
            if not (bias := self._names.find(f"{update.module}.bias")):
                raise CannotServe(f"lora_bias is set, but the model's {module} has no bias to merge it into: use peft")
            self._tensors[bias] = Shifted(self._tensors[bias], update.bias * scale)

"""Published models' sizes, as the GGUF keys that llama.cpp's converter writes, with a synthetic vocabulary."""

import itertools
import string
from dataclasses import dataclass

import gguf
from tokenizers import pre_tokenizers

from engine.models.gguf.architectures import ARCHITECTURES
from engine.models.gguf.keys import Keys, read_config

CONTROL = ("<|endoftext|>", "<|im_start|>", "<|im_end|>")
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


@dataclass(frozen=True)
class Shape:
    architecture: str
    vocabulary: int
    tied: bool
    # Without the architecture's name before them.
    keys: dict

    @property
    def layers(self):
        return self.keys["block_count"]

    def model_keys(self, layers):
        own = self.keys | {"block_count": layers, "attention.layer_norm_rms_epsilon": 1e-6}
        own["attention.value_length"] = own["attention.key_length"]
        return {f"{self.architecture}.{key}": value for key, value in own.items()}

    def spec(self, layers):
        keys = Keys(self.model_keys(layers), self.architecture)
        config = read_config(keys, False) | {"vocab_size": self.vocabulary, "tie_word_embeddings": self.tied}
        return ARCHITECTURES[self.architecture].read_spec(keys, config, ())

    def tokenizer_keys(self):
        """Byte-level BPE, whose tokens are the shortest runs of letters. The race's prompts are token ids."""
        first = [*CONTROL, *sorted(pre_tokenizers.ByteLevel.alphabet())]
        runs = (run for size in itertools.count(2) for run in itertools.product(string.ascii_lowercase, repeat=size))
        words = list(map("".join, itertools.islice(runs, self.vocabulary - len(first))))
        types = [gguf.TokenType.CONTROL] * len(CONTROL) + [gguf.TokenType.NORMAL] * (self.vocabulary - len(CONTROL))
        return {
            "tokenizer.ggml.model": "gpt2",
            "tokenizer.ggml.pre": "qwen2",
            "tokenizer.ggml.tokens": first + words,
            "tokenizer.ggml.token_type": list(map(int, types)),
            "tokenizer.ggml.merges": [f"{word[:-1]} {word[-1]}" for word in words],
            "tokenizer.ggml.bos_token_id": 0,
            "tokenizer.ggml.eos_token_id": 2,
            "tokenizer.ggml.add_bos_token": False,
            "tokenizer.chat_template": TEMPLATE,
        }


SHAPES = {
    "Gemma-3-1B": Shape(
        "gemma3",
        vocabulary=262_144,
        tied=True,
        keys={
            "block_count": 26,
            "context_length": 32_768,
            "embedding_length": 1152,
            "feed_forward_length": 6912,
            "attention.head_count": 4,
            "attention.head_count_kv": 1,
            "attention.key_length": 256,
            "attention.sliding_window": 512,
            "rope.freq_base": 1e6,
            "rope.freq_base_swa": 1e4,
        },
    ),
    "Qwen3.5-0.8B": Shape(
        "qwen35",
        vocabulary=248_320,
        tied=True,
        keys={
            "block_count": 24,
            "context_length": 262_144,
            "embedding_length": 1024,
            "feed_forward_length": 3584,
            "attention.head_count": 8,
            "attention.head_count_kv": 2,
            "attention.key_length": 256,
            "full_attention_interval": 4,
            "rope.freq_base": 1e7,
            "rope.dimension_count": 64,
            "rope.dimension_sections": [11, 11, 10, 0],
            "ssm.conv_kernel": 4,
            "ssm.state_size": 128,
            "ssm.group_count": 16,
            "ssm.time_step_rank": 16,
            "ssm.inner_size": 2048,
        },
    ),
    "Qwen3-30B-A3B": Shape(
        "qwen3moe",
        vocabulary=151_936,
        tied=False,
        keys={
            "block_count": 48,
            "context_length": 40_960,
            "embedding_length": 2048,
            "feed_forward_length": 6144,
            "attention.head_count": 32,
            "attention.head_count_kv": 4,
            "attention.key_length": 128,
            "rope.freq_base": 1e6,
            "expert_count": 128,
            "expert_used_count": 8,
            "expert_feed_forward_length": 768,
        },
    ),
}

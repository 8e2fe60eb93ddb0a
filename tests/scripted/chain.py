"""A Llama checkpoint whose next token depends on the last one alone, so a prompt's last token chooses what it says.

Unlike the tape it takes prompts of any length, can talk for ever, and runs on the CPU kernels, which start quickly.
Nothing in it is random. Stored resume tokens hold its fingerprint, so its config and weights must stay as they are.
"""

import json
from itertools import pairwise

import numpy as np
from safetensors.numpy import save_file
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers

from tests.scripted.cases import split
from tests.scripted.tape import CHAT_TEMPLATE, MARKERS, RUNNER_UP, SPECIAL_TOKENS, _byte_level_spelling

WIDTH, HEAD, CONTEXT = 384, 64, 131_072
# The logits after this token are not finite.
POISON = b"POISON"

# In each chain the first piece is the cue. A piece that comes twice closes a loop.
TALK = [
    "<assistant>|One|, two|, three|, four|, five|, six.|<eot>",
    "@|Tick| tock.| Tack| tuck.| Tick| tock.",
    "?|<think>|Let| me| see| Q:|</think>|Seven|.| Q: |more|<eos>",
    'J|{"name":|"Ada"|,"tags":[|"x"|,"y"|,"z"|,"y"',
    b"U|caf|\xc3|\xa9| <|end|>!|after|<eos>",
    "E|\x1b[2J|終|<eos>",
    "N|fine|POISON",
]

_TURNS = "{% for m in messages %}<{{ m.role }}>\n{{ m.content.split('</think>')[-1] }}<eot>\n{% endfor %}"
# The model opens its trace itself, and switching it off puts an empty one in the prompt.
QWEN3_TEMPLATE = _TURNS + (
    "{% if add_generation_prompt %}{{ '<assistant>\\n' }}"
    "{% if enable_thinking is defined and enable_thinking is false %}{{ '<think>\\n\\n</think>\\n\\n' }}{% endif %}"
    "{% endif %}"
)
QWEN3_TALK = ["\n|<think>|Let| me| see| Q:|</think>|\n\n|Seven|.|<eot>"]
# The prompt opens the trace.
R1_TEMPLATE = _TURNS + "{% if add_generation_prompt %}{{ '<assistant><think>\\n' }}{% endif %}"
R1_TALK = ["\n|Let| me| see| Q:|</think>|\n\n|Seven|.|<eot>"]


def build(folder, chains=TALK, template=CHAT_TEMPLATE, special_markers=False, **generation_config):
    """Write the checkpoint, and return each piece's id. A piece with no chain is followed by an end token."""
    chains = [split(chain) for chain in chains]
    single_bytes = [bytes([value]) for value in range(256)]
    pieces = [*SPECIAL_TOKENS, *MARKERS, *single_bytes, b"\n\n", POISON, *(p for chain in chains for p in chain)]
    ids = {piece: index for index, piece in enumerate(dict.fromkeys(pieces))}
    folder.mkdir(parents=True, exist_ok=True)
    _write_tokenizer(folder, ids, special_markers)
    _write_weights(folder, ids, dict(pair for chain in chains for pair in pairwise(chain)))
    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "vocab_size": len(ids),
        "hidden_size": WIDTH,
        "intermediate_size": HEAD,
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
        "num_key_value_heads": 1,
        "head_dim": HEAD,
        "max_position_embeddings": CONTEXT,
        "rms_norm_eps": 1e-6,
        "rope_theta": 10000.0,
        "tie_word_embeddings": False,
        "eos_token_id": ids[b"<eos>"],
    }
    files = {
        "config.json": config,
        "generation_config.json": {"eos_token_id": [ids[b"<eom>"]], "do_sample": False} | generation_config,
        "tokenizer_config.json": {"eos_token": "<eos>", "chat_template": template},
    }
    for name, value in files.items():
        (folder / name).write_text(json.dumps(value, indent=2))
    return ids


def _write_tokenizer(folder, ids, special_markers):
    newline = _byte_level_spelling(b"\n")
    vocabulary = {_byte_level_spelling(piece): index for piece, index in ids.items()}
    tokenizer = Tokenizer(models.BPE(vocabulary, [(newline, newline)]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([piece.decode() for piece in SPECIAL_TOKENS])
    add = tokenizer.add_special_tokens if special_markers else tokenizer.add_tokens
    add([AddedToken(piece.decode(), normalized=False) for piece in MARKERS])
    tokenizer.save(str(folder / "tokenizer.json"))


def _write_weights(folder, ids, following):
    embeddings, head = np.eye(len(ids), WIDTH), np.zeros((len(ids), WIDTH))
    embeddings[ids[POISON]] = np.nan
    head[ids[RUNNER_UP], : len(ids)] = 0.5
    for piece, index in ids.items():
        head[ids[following.get(piece, b"<eos>")], index] = 1
    weights = {"model.embed_tokens": embeddings, "lm_head": head, "model.norm": np.ones(WIDTH)}
    layer = {name: np.ones(WIDTH) for name in ("input_layernorm", "post_attention_layernorm")}
    for name in ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj", "mlp.gate_proj", "mlp.up_proj"):
        layer[name] = np.zeros((HEAD, WIDTH))
    for name in ("self_attn.o_proj", "mlp.down_proj"):
        layer[name] = np.zeros((WIDTH, HEAD))
    weights |= {f"model.layers.0.{name}": value for name, value in layer.items()}
    tensors = {f"{name}.weight": value.astype(np.float16) for name, value in weights.items()}
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})

"""What llama.cpp calls each tensor."""

from engine.models.decoder import TensorNames

NAMES = TensorNames(
    embedding="token_embd",
    head="output",
    final_norm="output_norm",
    layers="blk",
    in_layer={
        "attention_norm": "attn_norm",
        "query": "attn_q",
        "key": "attn_k",
        "value": "attn_v",
        "output": "attn_output",
        "query_norm": "attn_q_norm",
        "key_norm": "attn_k_norm",
        "mlp_norm": "ffn_norm",
        "gate": "ffn_gate",
        "up": "ffn_up",
        "down": "ffn_down",
        "router": "ffn_gate_inp",
        # Fused tensors, which `joined.py` splits.
        "query_key_value": "attn_qkv",
        "gates": "ffn_gate_exps",
        "ups": "ffn_up_exps",
        "downs": "ffn_down_exps",
        "gates_and_ups": "ffn_gate_up_exps",
        # No file has these names: they are given to the parts of a split tensor.
        "expert_gate": "ffn_gate_exps.{}",
        "expert_up": "ffn_up_exps.{}",
        "expert_down": "ffn_down_exps.{}",
    },
)
GEMMA3_NAMES = NAMES.with_roles(attention_output_norm="post_attention_norm", mlp_output_norm="post_ffw_norm")
QWEN3_5_NAMES = NAMES.with_roles(
    mlp_norm="post_attention_norm",
    delta_qkv="attn_qkv",
    delta_gate="attn_gate",
    delta_strength="ssm_beta",
    delta_decay="ssm_alpha",
    delta_output="ssm_out",
    delta_convolution="ssm_conv1d",
    delta_norm="ssm_norm",
    # These two are full tensor names, with no ".weight" to add.
    delta_rate="ssm_a",
    delta_decay_bias="ssm_dt.bias",
)
# Llama 3's scaling of RoPE, as a divisor for each frequency.
ROPE_DIVISORS = "rope_freqs.weight"

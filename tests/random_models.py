"""Small checkpoints with random weights, whose answers depend on their input as a real model's do."""

from tests.scripted import tape

SMALL = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "initializer_range": 0.2,
}


# The least that makes a small model of these types use all that is particular to them.
GEMMA3 = {"num_hidden_layers": 3, "head_dim": 24, "query_pre_attn_scalar": 40, "sliding_window": 21}
GEMMA3["layer_types"] = ["sliding_attention", "full_attention", "sliding_attention"]
EXPERTS = {"num_experts": 7, "num_experts_per_tok": 3, "moe_intermediate_size": 40, "norm_topk_prob": True}
DELTA = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 24,
}


def build(folder, model_type="llama", dtype="bfloat16", seed=0, **config):
    """Write a checkpoint with the scripted model's byte-level tokenizer and chat template. Returns its folder."""
    import torch
    import transformers

    size = len(tape.build(folder, [], "byte-level").ids)
    (folder / "generation_config.json").unlink()
    settings = SMALL | {"vocab_size": size, "bos_token_id": 0, "eos_token_id": 0, "pad_token_id": None} | config
    torch.manual_seed(seed)
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(model_type, **settings))
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            # Norms start as ones and biases as zeros, which would hide a fault in their use.
            if parameter.ndim == 1:
                parameter += 0.2 * torch.randn_like(parameter)
            # A delta layer starts by forgetting all but the last token or two, which would hide a wrong state.
            if name.endswith("A_log"):
                parameter.copy_(torch.linspace(-6, 0, parameter.numel()).view(parameter.shape))
    model.to(getattr(torch, dtype)).save_pretrained(folder)
    return folder

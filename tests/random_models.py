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
        for parameter in model.parameters():
            # Norms start as ones and biases as zeros, which would hide a fault in their use.
            if parameter.ndim == 1:
                parameter += 0.2 * torch.randn_like(parameter)
    model.to(getattr(torch, dtype)).save_pretrained(folder)
    return folder

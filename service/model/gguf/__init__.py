"""Reads a GGUF file's tokenizer, chat template and end tokens into a `Checkpoint`. The engine reads its weights."""

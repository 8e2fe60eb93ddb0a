"""The torch back end: transformers' own model classes, given a paged KV cache."""

"""The Llama family as numba kernels: 16-bit weights, float32 sums, and the same bits however rows are batched."""

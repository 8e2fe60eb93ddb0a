"""Decoders as numba kernels: weights as they are stored, float32 sums, and the same bits however rows are batched."""

"""Decoders on a GPU: Triton kernels between torch's matrix products, in bfloat16 with float32 sums."""

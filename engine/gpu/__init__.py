"""The Triton back end: the forward pass as Triton kernels and torch's matrix products, with float32 sums.

Start reading at `backend.py`. docs/gpu.md describes a step, and says what has been tested: none of this has run on a
GPU. A *row* is one token of the step. The torch back end also uses this package's sampler and FP8 kernels.
"""

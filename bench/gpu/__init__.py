"""`python -m bench.gpu`: check everything on a GPU, and then time it. docs/gpu.md describes the parts."""

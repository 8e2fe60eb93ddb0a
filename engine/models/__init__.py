"""Model families, described for the CPU and Triton kernels. This is the only package that knows tensors' names.

A family is one module with a `read_spec` function, and one line in `families.FAMILIES`. Start reading at `spec.py`.
"""

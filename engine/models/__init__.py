"""Model families, as the CPU and Triton kernels see them. This is the only package that spells a tensor's name.

A family is one module with a `read_spec` function, and one line in `families.FAMILIES`.
"""

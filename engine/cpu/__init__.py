"""The CPU back end: the model's forward pass as numba kernels.

Weights stay in their stored type and sums are float32. The kernels are batch invariant: a token's logits are
bit-identical however tokens are batched. Start reading at `step.py`. These terms are used throughout:

- A *row* is one token of the step, and a matrix's *depth* is its input dimension.
- A *panel* is 32 output columns of a weight matrix, which is one thread's unit of work. It is stored as one or two
  *strips*, and a *tile* multiplies a few rows by one strip (`tiles.py`).
- A *form* is the type in which a matrix is kept, such as BF16 or Q4_K (`forms.py`).
- A step is a series of *phases*, each made of independent *items* that the threads share (`crew.py`).
"""

"""Where these tests run: on a GPU if there is one, and otherwise on CPU tensors under Triton's interpreter."""

import torch

ON_GPU = torch.cuda.is_available()
DEVICE = "cuda" if ON_GPU else "cpu"
# For one kernel and for logits, in float32. A GPU's exponentials and roots are approximate, and its sums are reordered.
KERNEL_TOLERANCE, LOGIT_TOLERANCE = (1e-4, 1e-3) if ON_GPU else (1e-5, 2e-4)

"""Weight files: where each tensor is, and how to read it. Nothing here knows what a tensor is for."""

"""Tensor parallelism: several processes, the ranks, each hold a slice of every layer and add up their results."""

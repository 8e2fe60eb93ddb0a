"""The inference engine: it schedules requests, runs the model and samples tokens.

It is synchronous, and deals only in token ids: text and stop rules belong to `stopping`. Start reading at `core.py` for
a step, or at `loading.py` for start-up. Nothing in this package is public.
"""

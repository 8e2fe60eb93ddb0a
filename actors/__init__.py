"""The request actor, the batcher actor, their runtime, and the messages between their two processes.

docs/architecture.md follows one request through them, and explains leases, grants and credit. Nothing in this package
is public.
"""

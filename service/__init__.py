"""The server's edges: gRPC, HTTP, validation, settings, metrics, start-up and drain.

This package is the server's inside: nothing in it is public.
"""

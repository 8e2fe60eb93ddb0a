"""A batch in, sampled tokens out. Synchronous, and knows no text.

This package is the server's inside: nothing in it is public.
"""

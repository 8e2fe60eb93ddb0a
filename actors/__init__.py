"""The actor runtime, the messages between the two processes, the request actor and the batcher actor.

This package is the server's inside: nothing in it is public.
"""

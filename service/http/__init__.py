"""The HTTP port: probes, metrics and OpenAI's protocol.

A request flows `server` → `routes` → `requests`, which makes an `order` → `choices` → the same front as gRPC's, and
back through `replies`.
"""

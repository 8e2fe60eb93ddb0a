"""The front end and the command line: gRPC, HTTP, validation, settings, telemetry, start-up and shutdown.

docs/architecture.md has a map. Nothing in this package is public.
"""

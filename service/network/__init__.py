"""Ports, TLS, and who is calling."""

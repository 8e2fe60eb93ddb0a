"""Listening sockets, TLS and authentication."""

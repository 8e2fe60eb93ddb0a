"""The gRPC protocol: the server with health and reflection, and the generation service's methods."""

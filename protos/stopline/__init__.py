"""What a caller of a stopline server needs: the generated gRPC stubs, in `stopline.v1`."""

__version__ = "0.1.0"

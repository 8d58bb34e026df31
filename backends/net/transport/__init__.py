"""The ZeroMQ sockets that carry the protocol."""

"""The ZeroMQ layer: protocol, transport, daemon, client and deployment. It imports no numerical library."""

"""The backends of the edge domain: a simulator, and live daemons over ZeroMQ."""

"""The backends of the mesh domain: a simulator, and live peers over ZeroMQ."""

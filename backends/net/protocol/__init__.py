"""Messages and connection state machines, without I/O."""

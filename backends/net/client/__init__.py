"""The client that submits tasks to daemons."""

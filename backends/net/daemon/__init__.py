"""The daemon that queues, forwards and executes tasks."""

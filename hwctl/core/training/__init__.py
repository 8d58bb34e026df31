"""The base classes for trainable agents and their environments, and the checkpoint format."""

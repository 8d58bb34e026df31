"""The trained edge agents."""

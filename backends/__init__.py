"""The systems under control: a simulator and a hardware or live backend for each domain."""

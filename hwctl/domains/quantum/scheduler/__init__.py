"""The state machine of quantum tasks and nodes."""

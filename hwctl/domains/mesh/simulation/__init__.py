"""The discrete-event simulation of a mesh."""

"""Rendering of runs and comparisons as one HTML page, without scripts or external resources."""

"""Run directories and their analysis."""

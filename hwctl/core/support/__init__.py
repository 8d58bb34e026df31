"""Utilities for files, JSON, imports, signals and number formatting."""

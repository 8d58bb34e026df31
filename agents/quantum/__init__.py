"""Agents that schedule tasks on a fleet of quantum processors."""

"""The queueing model of a cluster, rate estimation and plan validation."""

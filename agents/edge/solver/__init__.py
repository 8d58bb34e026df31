"""The default edge agent, which minimises the worst latency numerically."""

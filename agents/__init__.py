"""The built-in agents, grouped by domain, and the learning algorithms that they share."""

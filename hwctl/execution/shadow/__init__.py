"""Shadow agents, which receive a live run's observations in a subprocess. Their actions are compared, not applied."""

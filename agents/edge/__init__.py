"""Load balancers for the edge cluster."""

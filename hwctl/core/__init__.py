"""The interfaces of rigs, backends and agents that all domains share, and the control loop."""

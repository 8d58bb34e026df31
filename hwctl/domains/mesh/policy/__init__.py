"""The logic that runs on each mesh device, simulated or live: gossip, and the choice of where a task runs."""

"""Execution of agents: single runs, training, replay, calibration, sweeps and circuit batches."""

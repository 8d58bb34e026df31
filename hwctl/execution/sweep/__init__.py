"""Execution of the runs (trials) of a comparison, locally or on Dask, and storage of their results for resuming."""

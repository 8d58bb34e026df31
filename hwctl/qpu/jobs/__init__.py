"""Submission and polling of jobs, the budget of device time, and the processing of results."""

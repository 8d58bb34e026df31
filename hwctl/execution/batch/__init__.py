"""Execution of resumable batches of users' circuits on a fleet of quantum devices."""

"""The public Python API, with one function for each command. The `hwctl` package exports these functions."""

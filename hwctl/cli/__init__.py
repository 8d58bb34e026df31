"""The `hwctl` command line. Commands import heavy modules inside their functions, so that `--help` starts quickly."""

"""Deployment of daemons: the files and systemd units of remote nodes, and processes on this machine."""

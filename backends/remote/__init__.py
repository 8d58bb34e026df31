"""The `remote` backend and the `hwctl serve` server, through which an agent controls another machine's backend."""

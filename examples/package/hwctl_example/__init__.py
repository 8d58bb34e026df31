"""An example package that registers an agent and a backend with hwctl through entry points."""

"""The entry point of `python -m hwctl`."""

from hwctl.cli.main import main

main()

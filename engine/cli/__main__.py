"""`python -m engine.cli` is the `engine` command."""

from engine.cli import main

main()

"""The `pca` command. The numerical stack is imported only once a command runs, so that help is quick."""

from pipeline.cli.commands import main

__all__ = ["main"]

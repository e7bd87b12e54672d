"""`samesum train`."""

from samesum.cli.train.command import train

__all__ = ["train"]

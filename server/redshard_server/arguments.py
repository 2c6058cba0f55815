"""The former name of `cli.arguments`, until its last two importers have moved."""

from redshard_server.cli.arguments import Arguments, UsageError

__all__ = ["Arguments", "UsageError"]

"""The `redshard` command. Each subcommand imports what it needs only when it runs."""

import argparse
import logging
import os
import signal
import sys
from collections.abc import Sequence

from redshard_router.settings import StartupError
from redshard_server.bench.flags import add_bench_flags
from redshard_server.cli.arguments import Arguments, UsageError
from redshard_server.logs import configure_logging

logger = logging.getLogger(__name__)


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="redshard", description="A text-generation server.")
    commands = parser.add_subparsers(metavar="COMMAND", required=True)

    for name, run, meaning in (
        ("serve", _serve, "serve a model over HTTP"),
        ("launch", _launch, "serve as TGI's or vLLM's container would, given its arguments"),
        ("tune", _tune, "time this GPU's kernels for a model, with the flags of serve"),
        ("doctor", _doctor, "check that this machine can serve, and say what to fix"),
    ):
        # With another prefix, flags pass through as words, for `Arguments` to read.
        command = commands.add_parser(name, help=meaning, add_help=False, prefix_chars="+")
        command.add_argument("words", nargs=argparse.REMAINDER)
        command.set_defaults(run=run)

    bench = commands.add_parser("bench", help="time an OpenAI-style server", allow_abbrev=False)
    add_bench_flags(bench)
    bench.set_defaults(run=_bench)
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    parsed = build_parser().parse_args(arguments)
    configure_logging(hide_error_text=True)
    # Leave by an exception, so that child processes are collected on the way out.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    try:
        status: int = parsed.run(parsed)
    except (StartupError, UsageError) as error:
        logger.error("Cannot start: %s", " ".join(str(error).split()))
        return 2 if isinstance(error, UsageError) else 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    return status


def _serve(parsed: argparse.Namespace) -> int:
    from redshard_server.serve import serve

    return serve(Arguments(parsed.words).settings(os.environ))


def _launch(parsed: argparse.Namespace) -> int:
    from redshard_server.cli.container import container_settings
    from redshard_server.serve import serve

    if parsed.words[:1] == ["tune"]:  # so that it finds the caches that a server would
        from redshard_server.tune.command import tune

        return tune(container_settings(parsed.words[1:], os.environ))
    return serve(container_settings(parsed.words, os.environ))


def _tune(parsed: argparse.Namespace) -> int:
    from redshard_server.tune.command import tune

    return tune(Arguments(parsed.words).settings(os.environ))


def _doctor(parsed: argparse.Namespace) -> int:
    from redshard_server.doctor.command import doctor

    return doctor(parsed.words)


def _bench(parsed: argparse.Namespace) -> int:
    from redshard_server.bench.command import bench

    return bench(parsed)

"""The command line of `redshard doctor`, and its report as text or JSON."""

import argparse
import os
import signal
import sys
import textwrap
from collections import Counter
from collections.abc import Sequence
from contextlib import closing

import msgspec

from redshard_server import flag_values
from redshard_server.cli.arguments import Arguments
from redshard_server.doctor.examination import Examination
from redshard_server.doctor.facts import Finding
from redshard_server.doctor.isolation import Sandbox
from redshard_server.doctor.privacy import Redactor

_MARGIN = 23


def doctor(words: Sequence[str]) -> int:
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # 0 would mean healthy.
    options, rest = _build_parser().parse_known_args(words)
    settings = Arguments(rest).settings(os.environ, model="")

    findings = []
    with closing(Sandbox(options.timeout)) as sandbox:
        examination = Examination(settings, sandbox)
        for finding in examination.findings():
            findings.append(finding)
            print(_as_text(finding), file=sys.stderr if options.json else sys.stdout, flush=True)

    counts = Counter(finding.status for finding in findings)
    if options.json:
        report = {
            "format": 1,
            "ok": not counts["error"],
            "system": examination.system,
            "torch": examination.torch,
            "findings": findings,
        }
        clean = Redactor(settings, os.environ).clean(msgspec.to_builtins(report))
        print(msgspec.json.format(msgspec.json.encode(clean)).decode())
    else:
        print(f"\nErrors: {counts['error']}. Warnings: {counts['warning']}.")
    return 1 if counts["error"] else 0


def _build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="redshard doctor",
        usage="%(prog)s [MODEL] [flags]",
        description="Checks that this machine can serve. MODEL is loaded, for its memory plan.",
        epilog="The flags of `redshard serve` apply too, such as --device and --dtype.",
        allow_abbrev=False,
    )
    parser.add_argument("--json", action="store_true", help="print a report that is fit to share")
    parser.add_argument(
        "--timeout",
        type=flag_values.count,
        default=600,
        metavar="S",
        help="the seconds that one check may take (default: %(default)s)",
    )
    return parser


def _as_text(finding: Finding) -> str:
    parts = {
        f"{finding.status:8}{finding.topic}": finding.summary,
        f"{'':8}remedy:": finding.remedy,
    }
    return "\n".join(
        textwrap.fill(
            text,
            width=100,
            initial_indent=label.ljust(_MARGIN),
            subsequent_indent=" " * _MARGIN,
            break_long_words=False,
            break_on_hyphens=False,
        )
        for label, text in parts.items()
        if text
    )

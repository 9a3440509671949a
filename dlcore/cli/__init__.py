"""The `dlcore` command."""

import io
import os
import signal
import sys
from collections.abc import Sequence
from contextlib import redirect_stderr, redirect_stdout

from dlcore.cli.commands import COMMANDS
from dlcore.core.errors import Error, UsageError
from dlcore.core.job import job


def _usage() -> str:
    summaries = {name: (run.__doc__ or "").splitlines()[0] for name, run in COMMANDS.items()}
    lines = [f"  {name:<9} {summary}" for name, summary in summaries.items()]
    return "\n".join(["usage: dlcore COMMAND [--help] ...", "", *lines])


def _run(name: str, arguments: list[str]) -> int:
    if job.size > 1 and name not in ("train", "evaluate"):
        raise UsageError(f"ranks cannot share `dlcore {name}`: launch it as one process")
    if job.rank == 0:
        return COMMANDS[name](arguments)
    with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
        return COMMANDS[name](arguments)


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status. Faults of the input get a line, not a traceback."""
    name, *rest = list(sys.argv[1:] if arguments is None else arguments) or ["--help"]
    if name in ("-h", "--help"):
        print(_usage())
        return 0
    if name not in COMMANDS:
        print(f"error: there is no command {name!r}\n{_usage()}", file=sys.stderr)
        return 2
    if isinstance(sys.stdout, io.TextIOWrapper):  # Windows would redirect in a code page
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
    try:
        status = _run(name, rest)
        sys.stdout.flush()
        return status
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:  # as after `| head`; Python would complain again on exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except (Error, OSError, MemoryError) as error:
        job.fail(f"error: {error}")
        return 1

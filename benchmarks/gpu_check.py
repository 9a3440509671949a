"""All that needs a GPU, in one command and under 8 minutes, the most important first.

    python benchmarks/gpu_check.py --mnist FOLDER --imagenette FOLDER
    python benchmarks/gpu_check.py doctor alexnet     only these stages
    python benchmarks/gpu_check.py --rehearse         try this script on the CPU, at tiny sizes

It writes benchmarks/results/gpu-CARD.json again after each finding, so a cut-off run loses nothing.
Each stage is a process of its own with a time limit: a crash or a hang costs only that stage.
It needs PyTorch, pytest, pytest-xdist and hypothesis, and compute-sanitizer on the PATH.
"""

import argparse
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import threading
import time
from collections import deque
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

HERE = Path(__file__).resolve().parent
MARK = "FINDING "  # starts a line of JSON in a stage's output
# The most seconds for each. They add up to more than the budget, since few need them all.
LIMITS = {
    "doctor": 45,
    "tests": 120,
    "lenet5": 60,
    "alexnet": 130,
    "accuracy": 70,
    "memcheck": 45,
    "racecheck": 45,
    "epoch": 45,
    "devices": 60,
}
BUDGET = 465


def command_for(stage: str, args: argparse.Namespace) -> list[str] | None:
    """None if its tool is missing."""
    options = [f"--{name}={path}" for name in ("mnist", "imagenette") if (path := vars(args)[name])]
    options += ["--rehearse"] * args.rehearse
    command = [sys.executable, str(HERE / "gpu_stages.py"), stage, *options]
    if stage not in ("memcheck", "racecheck"):
        return command
    tool = shutil.which("compute-sanitizer")
    # Libraries probe the driver with calls that may fail; CuPy raises for those that matter.
    flags = ["--error-exitcode", "1", *["--report-api-errors", "no"] * (stage == "memcheck")]
    return [tool, "--tool", stage, *flags, *command] if tool else None


class Results:
    def __init__(self, folder: Path, is_rehearsal: bool) -> None:
        self.folder, self.prefix = folder, "rehearsal" if is_rehearsal else "gpu"
        self.content: dict[str, Any] = {"date": f"{datetime.now(UTC):%Y-%m-%d}", "stages": {}}
        self.path: Path | None = None  # known once a stage has found the device

    def note(self, stage: str, findings: dict[str, Any]) -> None:
        if "device" in findings:
            self.content["device"] = findings.pop("device")
            card = re.sub(r"[^a-z0-9]+", "-", findings.pop("card").lower()).strip("-")
            self.path = self.folder / f"{self.prefix}-{card}.json"
        self.content["stages"].setdefault(stage, {}).update(findings)
        if self.path:
            self.folder.mkdir(parents=True, exist_ok=True)
            draft = self.path.with_suffix(".part")
            draft.write_text(json.dumps(self.content, indent=1) + "\n")
            draft.replace(self.path)


def run_stage(stage: str, command: list[str], limit: float, results: Results) -> str:
    """Pass the stage's findings to `results` as they come, and return how it ended."""
    paths = filter(None, [str(HERE.parent), os.environ.get("PYTHONPATH")])
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths), "PYTHONUNBUFFERED": "1"}
    pipes: dict[str, Any] = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    child = subprocess.Popen(
        command, env=environment, errors="replace", start_new_session=True, **pipes
    )
    started, tail = time.monotonic(), deque[str](maxlen=30)

    def stop() -> None:  # with its workers
        with suppress(ProcessLookupError):
            os.killpg(child.pid, signal.SIGKILL)

    alarm = threading.Timer(limit, stop)
    alarm.start()
    try:
        for line in child.stdout or ():
            if line.startswith(MARK) and line.endswith("\n"):
                print(f"  {line.removeprefix(MARK)}", end="", flush=True)
                results.note(stage, json.loads(line.removeprefix(MARK)))
            else:
                tail.append(line.rstrip()[:300])
        failed = child.wait()
    finally:
        alarm.cancel()
        stop()
    seconds = time.monotonic() - started
    outcome = ("out of time" if seconds >= limit else "failed") if failed else "finished"
    results.note(stage, {"seconds": round(seconds)} | ({"output": list(tail)} if failed else {}))
    if failed:
        print("\n".join(f"  {line}" for line in tail))
    return outcome


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("stages", nargs="*", help=f"of {', '.join(LIMITS)}")
    parser.add_argument("--mnist", type=Path, help="a folder of the four IDX files")
    parser.add_argument("--imagenette", type=Path, help="a folder with train/ and val/")
    parser.add_argument("--out", type=Path, default=HERE / "results", help="a folder")
    parser.add_argument("--budget", type=float, default=BUDGET, help="seconds for all stages")
    parser.add_argument("--rehearse", action="store_true")
    args = parser.parse_args(arguments)
    if unknown := set(args.stages) - set(LIMITS):
        parser.error(f"there is no stage {', '.join(unknown)}: choose from {', '.join(LIMITS)}")
    for folder in (args.mnist, args.imagenette):
        if folder and not folder.is_dir():
            parser.error(f"{folder} is not a folder")

    results, end, outcomes = Results(args.out, args.rehearse), time.monotonic() + args.budget, {}
    for stage in args.stages or LIMITS:
        print(stage, flush=True)
        # A stage that was asked for by name may take all the time that there is.
        limit = min(args.budget if args.stages else LIMITS[stage], end - time.monotonic())
        if (command := command_for(stage, args)) is None:
            outcomes[stage] = "not run: compute-sanitizer is not on the PATH"
        elif limit < 1:
            outcomes[stage] = "not run: no time was left"
        else:
            outcomes[stage] = run_stage(stage, command, limit, results)
            if not results.path:
                print("No device was found, so nothing was measured or written.")
                return 1
        results.note(stage, {"outcome": outcomes[stage]})
    print("", *(f"{stage:<10} {outcome}" for stage, outcome in outcomes.items()), sep="\n")
    print(f"written to {results.path}" if results.path else "nothing was written")
    return 0 if set(outcomes.values()) == {"finished"} else 1


if __name__ == "__main__":
    sys.exit(main())

"""Kill a run at random moments, resume it each time, and compare it with one left alone.

    python benchmarks/kill_and_resume.py [--kills 20] [flags for train.py]

The run saves a checkpoint every 20 ms, so that it resumes from many places within an epoch, and
some kills come while it writes. Every fifth kill comes while it starts.
"""

import argparse
import json
import random
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

TRAIN = [sys.executable, str(Path(__file__).parent.parent / "scripts/train.py")]
RECIPE = ["--epochs", "20", "--shift", "0.1", "--rotate", "10", "--checkpoint-minutes", "0.0003"]


def outcome(folder: Path) -> tuple[bytes, list[tuple[float, float]]]:
    lines = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    losses = [(line["train_loss"], line["val_loss"]) for line in lines]
    return (folder / "model.safetensors").read_bytes(), losses


def last_saved(folder: Path) -> int | None:
    with suppress(FileNotFoundError):
        return (folder / "checkpoint.safetensors").stat().st_mtime_ns
    return None


def kill_once(command: list[str], folder: Path, delay: float, from_launch: bool) -> str:
    """Returns where the run said that it took up again."""
    before = last_saved(folder)
    with subprocess.Popen([*command, folder], stdout=subprocess.PIPE, text=True) as run:
        lines = ["resuming (killed while starting)"] if from_launch else run.stdout
        said = next(line for line in lines if line.startswith("resuming"))
        while not from_launch and last_saved(folder) == before and run.poll() is None:
            time.sleep(0.002)  # it is still compiling
        time.sleep(delay)
        if run.poll() is not None:
            sys.exit(f"the run ended by itself, with status {run.returncode}: give it more epochs")
        run.kill()
    return " ".join(said.split())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=20)
    args, flags = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as root:
        alone, killed = Path(root, "alone"), Path(root, "killed")
        command = [*TRAIN, *RECIPE, *flags, "--resume", "--out"]
        start = time.perf_counter()
        subprocess.run([*command, alone], check=True, stdout=subprocess.DEVNULL)
        longest = (time.perf_counter() - start) / args.kills  # so that the run outlasts the kills
        for kill in range(1, args.kills + 1):
            from_launch = kill % 5 == 0
            delay = random.uniform(0, 0.6 if from_launch else longest)
            said = kill_once(command, killed, delay, from_launch)
            writing = ", killed while writing" if any(killed.glob(".*.draft")) else ""
            print(f"{kill:>2}: {said}{writing}", flush=True)
        subprocess.run([*command, killed], check=True, stdout=subprocess.DEVNULL)
        if outcome(killed) != outcome(alone):
            sys.exit("the two runs differ")
        print(f"after {args.kills} kills, the model file and the losses are the same")


if __name__ == "__main__":
    main()

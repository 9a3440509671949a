"""Train a model: `python scripts/train.py --help`. The same as `dlcore train`."""

import sys

from dlcore.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))

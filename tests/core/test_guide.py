"""The guide's samples run, in order, and their assertions hold."""

import re
from pathlib import Path

GUIDE = Path(__file__).parents[2] / "docs" / "guide.md"


def test_the_samples_run(host_device, capsys):
    samples = re.findall(r"```python\n(.*?)```", GUIDE.read_text("utf-8"), re.DOTALL)
    exec("\n".join(samples), {})
    assert f"kernels on {host_device}" in capsys.readouterr().out

"""The README and docs/ against the code: samples run, commands parse, and links lead somewhere."""

import inspect
import re
import shlex
import tomllib
from operator import attrgetter
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import dlcore as dl
from dlcore import cli
from dlcore.cli import commands
from dlcore.trainer.settings import read_toml
from tests.trainer.helpers import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
API = ROOT / "docs" / "api.md"
# Commands on other pages want a GPU, a download or minutes, so they are only parsed.
RUN_COMMANDS = ("cli.md", "report.md")
EXTRAS = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
PUBLIC = ("data", "interop", "losses", "models", "nn", "optim", "ranks", "viz")


def samples(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text("utf-8"), re.S | re.M)


@pytest.fixture
def readers_folder(tmp_path, monkeypatch):
    """The working folder, with the images that the pages speak of."""
    rng = np.random.default_rng(0)
    for folder, count in (("photos/cat", 10), ("photos/dog", 10), ("new", 2)):
        (tmp_path / folder).mkdir(parents=True)
        for number in range(count):
            pixels = rng.integers(0, 256, (40, 40, 3), np.uint8)
            Image.fromarray(pixels).save(tmp_path / folder / f"{number}.jpg")
    monkeypatch.chdir(tmp_path)


class Parsed(Exception):
    """A command's flags were accepted."""


def dlcore_commands(script):
    """The arguments of each call of the command, up to any redirection or comment."""
    text = script.replace("\\\n", " ").replace("scripts/train.py", "dlcore train")
    for line in re.findall(r"^[^#\n]*?\bdlcore ([^#>|&\n]+)", text, re.M):
        yield shlex.split(line)


@pytest.mark.parametrize("page", PAGES, ids=attrgetter("name"))
def test_the_samples_run(page, readers_folder, monkeypatch):
    if page.name != "shipping.md":  # tests/interop/test_manual.py has the weights that it needs
        exec(compile("\n".join(samples(page, "python")), f"<{page.name}>", "exec"), {})

    for text in samples(page, "toml"):
        Path("sample.toml").write_text(text)
        assert read_toml(Path("sample.toml"))

    script = "\n".join(samples(page, "sh"))
    for path in re.findall(r"\b(?:scripts|benchmarks|docs)/[\w/]+\.(?:py|ipynb)", script):
        assert (ROOT / path).exists()
    for extras in re.findall(r'"\.\[(.+?)\]"', script):
        assert set(extras.split(",")) <= set(EXTRAS)

    def only_parse(*arguments, parse=commands._parse, **options):
        parse(*arguments, **options)
        raise Parsed

    for arguments in dlcore_commands(script):
        if page.name in RUN_COMMANDS:
            assert cli.main(arguments) == 0
        elif arguments[0] != "doctor":
            monkeypatch.setattr(commands, "_parse", only_parse)
            with pytest.raises(Parsed):
                cli.main(arguments)


def test_no_sample_escapes_by_its_language():
    fences = [re.findall(r"^ *```(.*)", page.read_text("utf-8"), re.M) for page in PAGES]
    assert {name for page in fences for name in page[::2]} <= {"python", "sh", "toml", "text"}


@pytest.mark.parametrize("page", PAGES, ids=attrgetter("name"))
def test_links_lead_to_files_and_headings(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text("utf-8"), flags=re.S)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8").lower(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", text).replace(" ", "-") for text in headings]


def public_names(owner):
    if hasattr(owner, "__all__"):
        return set(owner.__all__)
    found = {name: item for name, item in vars(owner).items() if not name.startswith("_")}
    if owner is dl:
        return {name for name, item in found.items() if not inspect.ismodule(item)}
    functions = {name: item for name, item in found.items() if inspect.isfunction(item)}
    return {name for name, item in functions.items() if item.__module__ == owner.__name__}


def test_the_api_page_has_every_name_and_their_true_arguments():
    sections = dict(re.findall(r"^## (\S+)\n(.*?)(?=^## |\Z)", API.read_text("utf-8"), re.S | re.M))
    for name, owner in [("dl", dl), *((f"dl.{name}", getattr(dl, name)) for name in PUBLIC)]:
        cells = " ".join(re.findall(r"^\| (.*?) \|", sections[name], re.M))
        listed = dict(re.findall(r"`(\w+)(?:\((.*?)\))?`", cells))
        assert set(listed) == public_names(owner)
        for entry, arguments in listed.items():
            if arguments:
                given = [part.split("=")[0].strip("*") for part in arguments.split(", ")]
                assert given == list(inspect.signature(getattr(owner, entry)).parameters), entry


def test_the_command_page_has_every_command():
    listed = re.findall(r"^\| `dlcore ([\w-]+)", (ROOT / "docs/cli.md").read_text("utf-8"), re.M)
    assert sorted(listed) == sorted(commands.COMMANDS)


@pytest.mark.extras
def test_the_tour_runs_in_a_notebook(tmp_path, monkeypatch):
    nbclient, nbformat, _ = map(pytest.importorskip, ["nbclient", "nbformat", "ipykernel"])
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.delenv("MPLBACKEND", raising=False)
    tour = nbformat.read(ROOT / "docs" / "tour.ipynb", as_version=4)
    # A run that is drawn from its first step, however fast this machine is.
    eager = "from dlcore.trainer import callbacks; callbacks.FIRST_DRAWING = 0"
    tour.cells.insert(0, nbformat.v4.new_code_cell(eager))
    updates = []

    class Client(nbclient.NotebookClient):
        def process_message(self, message, *rest):
            updates.append(message)
            return super().process_message(message, *rest)

    Client(tour).execute(cwd=tmp_path)

    def outputs(words):
        (cell,) = [cell for cell in tour.cells if cell.cell_type == "code" and words in cell.source]
        return [output.data["text/html"] for output in cell.outputs if "data" in output]

    assert [page.count("<img") for page in outputs("dl.data.load")] == [24]
    assert ["(1, 12, 12, 16)" in page for page in outputs("model.summary")] == [True]
    assert [page.count("<img") for page in outputs("dl.fit(")] == [2]
    assert "Worst mistakes" in outputs("dl.report")[0]
    live = [message["content"].get("data", {}).get("text/html", "") for message in updates]
    assert sum("<progress" in page and "<img" in page for page in live) >= 5
    assert not [message for message in updates if message["content"].get("name") == "stderr"]

"""Putting a report's page together."""

from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from dlcore import nn
from dlcore.core.errors import InputError
from dlcore.data import Dataset
from dlcore.data import load as load_data
from dlcore.pages import picture, render
from dlcore.pages.charts import Chart, Line, chart
from dlcore.reporting.examination import Examination, examine
from dlcore.reporting.findings import HEALTHY, Finding, findings
from dlcore.reporting.runs import Run, read_run
from dlcore.trainer.modelfile import AnyPath, load
from dlcore.trainer.tensorfile import replacing
from dlcore.viz.figures import filter_mosaic

MATRIX_CLASSES = 25


@dataclass
class Section:
    """One run's part of the page."""

    run: Run
    seen: Examination | None = None
    filters: str | None = None  # a picture
    notes: list[str] = field(default_factory=list)  # on what had to be left out

    @property
    def findings(self) -> list[Finding]:
        return findings(self.run, self.seen)

    def ratio_chart(self) -> Chart:
        epochs, (low, high) = self.run.history["epoch"], HEALTHY
        lines = [
            Line(name, epochs, [100 * x if x else None for x in ratios], number, number % 20 > 9)
            for number, (name, ratios) in enumerate(self.run.ratios.items())
        ]
        band = 100 * low, 100 * high
        return chart("Update / weight, in %", lines, band, xlabel="epoch", yscale="log")

    def confusion(self) -> tuple[list[str], np.ndarray]:
        """Names and counts. Of many classes, it keeps those of the commonest mistakes."""
        assert self.seen
        truth, guesses, names = self.seen.truth, self.seen.guesses, list(self.seen.classes)
        if len(names) > MATRIX_CLASSES:
            pairs = np.stack([truth, guesses], axis=1)[truth != guesses]
            pairs, counts = np.unique(pairs, axis=0, return_counts=True)
            ranked = dict.fromkeys([*pairs[(-counts).argsort(kind="stable")].flat, *truth])
            kept = sorted(list(ranked)[:MATRIX_CLASSES])
            places = np.full(len(names), len(kept))
            places[kept] = range(len(kept))
            truth, guesses = places[truth], places[guesses]
            names = [*(names[number] for number in kept), "(all others)"]
        matrix = np.zeros((len(names), len(names)), int)
        np.add.at(matrix, (truth, guesses), 1)
        return names, matrix


def _dataset(run: Run, given: Any) -> Dataset:
    """The data, cut down as the run cut it."""
    given = run.history.data if given is None else given
    settings, classes = run.settings, run.folder.classes
    # A Dataset that was passed to `fit` is recorded by its title, "mnist-sample (a sample of...)".
    recorded = settings.data if Path(settings.data).exists() else settings.data.split(" (")[0]
    if given is None and recorded in ("arrays", "a split"):
        raise InputError("its data was in memory: pass that to dl.report as data=")
    subset = str(classes) if classes.exists() else settings.classes
    dataset = load_data(
        recorded if given is None else given, classes=subset, per_class=settings.per_class
    )
    if not len(dataset.val):
        raise InputError("the data has no validation images")
    return dataset


def _section(run: Run, model: nn.Module | None, data: Any) -> Section:
    """The curves are worth having even where the model or the data is not to be had."""
    section = Section(run)
    model = deepcopy(getattr(run.history, "model", model))  # the copy takes the saved weights
    try:
        trained = load(run.folder.path, model)
    except InputError as error:
        hint = "For a model with layers of your own, call dl.report(run, model=model)"
        section.notes.append(f"only the curves of {run.name} are shown: {error}. {hint}")
        return section
    with suppress(InputError):  # it has no filters
        section.filters = picture((255 * filter_mosaic(trained)[1]).astype(np.uint8))
    try:
        section.seen = examine(trained, _dataset(run, data), run.settings)
    except InputError as error:
        if data is not None:
            raise
        hint = "If the data has moved, name it with --data"
        section.notes.append(f"the predictions of {run.name} are left out: {error}. {hint}")
    return section


def _comparison(runs: list[Run]) -> dict[str, Any]:
    settings = [run.lasting for run in runs]
    differing = [name for name in settings[0] if len({each[name] for each in settings}) > 1]
    columns = {
        "val_top1": "Validation accuracy",
        "val_loss": "Validation loss",
        "train_loss": "Training loss",
    }
    lines = {x: [run.history.line(x, run.name, n) for n, run in enumerate(runs)] for x in columns}
    return {
        "differences": [[name, *(each[name] for each in settings)] for name in differing],
        "curves": [chart(title, lines[x], xlabel="epoch") for x, title in columns.items()],
    }


@dataclass
class Report:
    """What `dl.report` returns. A notebook shows its page."""

    path: Path
    findings: dict[str, list[Finding]]  # by run
    notes: list[str]

    def __repr__(self) -> str:
        lines = [
            f"{run}: {finding.title}. {finding.text}"
            for run, found in self.findings.items()
            for finding in found
        ]
        return "\n".join([*lines, *(f"note: {note}" for note in self.notes), f"wrote {self.path}"])

    def _repr_html_(self) -> str:
        return render("output", page=self.path.read_text("utf-8"), notes=[f"wrote {self.path}"])


def report(
    *runs: Any, model: nn.Module | None = None, data: Any = None, out: AnyPath | None = None
) -> Report:
    """Write one self-contained page on a run, or on several, which it compares.

    A run is its folder, or the History of a `fit` with `out`. The page goes to `out`, or to
    report.html in the first run's folder. With a folder, pass `data` if it was in memory or has
    moved, and `model` if it has layers of your own.
    """
    if not runs:
        raise InputError("name at least one run's folder, such as runs/lenet5-1")
    read = list(map(read_run, runs))
    path = read[0].folder.path / "report.html" if out is None else Path(out).expanduser()
    if path.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"the report's file must end in .html, but is {path}")
    sections = [_section(run, model, data) for run in read]
    comparison = _comparison(read) if len(read) > 1 else None
    with replacing(path) as draft:
        draft.write_text(render("report", sections=sections, comparison=comparison), "utf-8")
    found = {section.run.name: section.findings for section in sections}
    return Report(path, found, [note for section in sections for note in section.notes])

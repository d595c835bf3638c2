"""`graphadv train`."""

import json
import math
import sys
import tempfile
from argparse import Namespace
from contextlib import ExitStack
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from graphadv import Result, train_fast
from graphadv.cli import say
from graphadv.cli.inputs import TABLE_OPTIONS, check_input_options, read_public
from graphadv.cli.outputs import check_output, check_writable
from graphadv.cli.splits import read_split, remembered, to_rows
from graphadv.data.tables import Tables, read_for_training
from graphadv.settings import Settings
from graphadv.storage.files import replacing
from graphadv.training.ranks import is_first

_FILES = ("model.npz", "metrics.json", "curves.png")


def run(options: Namespace) -> int:
    settings = {entry.name: getattr(options, entry.name) for entry in fields(Settings) if entry.name in options}
    _check(options, settings)
    given, tables = read_split(options.split), None
    if options.nodes is not None:
        tables = _read_tables(options, settings)
        settings |= {name: value for name, value in _suited_to(tables).items() if settings.get(name) in (None, "auto")}
        direction = "go both ways; see --no-undirected" if settings["undirected"] else "go from source to target"
        print(*tables.report, f"  edges {direction}", sep="\n", file=sys.stderr)
    data = read_public(options) if tables is None else tables.data

    result = train_fast(data, split=to_rows(given, tables), **settings)
    if is_first():
        if tables is not None:
            result.notes = {"vocabulary": asdict(tables.vocabulary)}
            assert result.split is not None
            result.notes["split"] = remembered(result.split, tables, given)
        print(f"{result.metric}: " + ", ".join(f"{part} {score:.4f}" for part, score in result.metrics.items()))
        _keep(result, options)
    return 130 if result.interrupted else 0


def _check(options: Namespace, settings: dict[str, Any]) -> None:
    Settings.of(settings)
    check_input_options(options)
    files = [options.out / name for name in _FILES]
    for file in files:
        check_output(file, options)
    if (checkpoint := settings.get("checkpoint")) is not None:
        check_writable(Path(checkpoint))
        if Path(checkpoint).resolve() in [path.resolve() for path in (options.out, *files)]:
            raise ValueError(f"--checkpoint {checkpoint} is where the run's results go; choose another name")


def _read_tables(options: Namespace, settings: dict[str, Any]) -> Tables:
    task = settings.get("task") or ("regression" if settings.get("metric") in ("rmse", "mae") else None)
    chosen = {name: getattr(options, name) for name in TABLE_OPTIONS}
    return read_for_training(Path(options.data), options.nodes, task=task, **chosen)


def _suited_to(tables: Tables) -> dict[str, Any]:
    settings = {"undirected": True, "task": "multiclass" if tables.vocabulary.classes else "regression"}
    return settings if tables.vocabulary.ids is None else settings | {"model": "gcn"}  # the others need real features


def _keep(result: Result, options: Namespace) -> None:
    """Only a finished run with --overwrite replaces another. A run that cannot go to --out goes elsewhere."""
    folder = options.out
    try:
        if any((folder / name).exists() for name in _FILES) and (result.interrupted or not options.overwrite):
            folder = Path(tempfile.mkdtemp(prefix="interrupted-" if result.interrupted else "run-", dir=folder))
            say("note", f"{options.out} keeps the run that is there; this one is in {folder}")
        with ExitStack() as stack:  # no file is renamed until all are written
            model, metrics, curves = (stack.enter_context(replacing(folder / name)) for name in _FILES)
            result.save(model)
            metrics.write_text(json.dumps(_report(result), indent=1))
            _plot(result, curves)
    except BaseException:
        spare = Path(tempfile.mkdtemp(prefix="graphadv-")) / _FILES[0]
        result.save(spare)
        say("note", f"the run could not be written to {folder}; its model is in {spare}")
        raise


def _report(result: Result) -> dict[str, Any]:
    def strict(record: dict[str, float]) -> dict[str, float | None]:
        return {name: value if math.isfinite(value) else None for name, value in record.items()}

    return {
        "metric": result.metric,
        **strict(result.metrics),
        "best_epoch": result.best_epoch,
        "interrupted": result.interrupted,
        "settings": result.settings,
        "history": list(map(strict, result.history)),
    }


def _plot(result: Result, path: Path) -> None:
    figure = Figure(figsize=(9, 3.5), layout="constrained")
    losses, scores = figure.subplots(1, 2)
    for axes, key, label in (
        (losses, "loss", "training"),
        (losses, "valid_loss", "validation"),
        (scores, "valid", "validation"),
    ):
        axes.plot([record.get(key, math.nan) for record in result.history], label=label)
    for axes, title in ((losses, "loss"), (scores, result.metric)):
        axes.axvline(result.best_epoch, color="grey", linestyle=":", label="kept")
        axes.set(xlabel="epoch", ylabel=title)
        axes.legend()
    figure.savefig(path, dpi=130)

"""`graphadv train`."""

import json
import math
import sys
from argparse import Namespace
from dataclasses import asdict, fields
from pathlib import Path

from matplotlib.figure import Figure

from graphadv.cli.inputs import check_free, read_public, read_split
from graphadv.data.tables import read_for_training
from graphadv.ranks import is_first
from graphadv.result import Result
from graphadv.settings import Settings
from graphadv.training import train_fast


def run(options: Namespace) -> int:
    settings = {entry.name: getattr(options, entry.name) for entry in fields(Settings) if entry.name in options}
    Settings.of(settings)
    model, metrics, curves = files = [options.out / name for name in ("model.npz", "metrics.json", "curves.png")]
    for file in files:
        check_free(file, options)
    notes = {}
    if options.nodes is None:
        data = read_public(options)
    else:
        columns = options.id_column, options.label_column, tuple(options.ignore), options.unlabelled
        tables = read_for_training(Path(options.data), options.nodes, *columns, settings.get("task"))
        data, vocabulary = tables.data, tables.vocabulary
        notes = {"vocabulary": asdict(vocabulary), "directed": settings.get("undirected") is False}
        if tables.pairs_once and "undirected" not in settings:
            settings["undirected"] = True
            print(
                "graphadv: note: each pair is listed once, so edges go both ways; see --no-undirected", file=sys.stderr
            )
        settings.setdefault("task", "multiclass" if vocabulary.classes else "regression")
        if vocabulary.ids is not None and settings.get("model", "auto") == "auto":
            settings["model"] = "gcn"  # the gate needs real features
    options.out.mkdir(parents=True, exist_ok=True)

    result = train_fast(data, split=read_split(options), **settings)
    if is_first():
        result.notes = notes
        result.save(model)
        scores = {part: None if math.isnan(score) else score for part, score in result.metrics.items()}
        history = [{k: None if math.isnan(v) else v for k, v in record.items()} for record in result.history]
        report = {"metric": result.metric, **scores, "best_epoch": result.best_epoch, "interrupted": result.interrupted}
        metrics.write_text(json.dumps(report | {"settings": result.settings, "history": history}, indent=1))
        _plot(result, curves)
        print(f"{result.metric}: " + ", ".join(f"{part} {score:.4f}" for part, score in result.metrics.items()))
    return 130 if result.interrupted else 0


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

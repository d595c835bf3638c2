"""The `graphadv` command. Only running a command imports torch, so `--help` answers at once."""

import argparse
import contextlib
import importlib
import sys
import warnings
from dataclasses import fields
from pathlib import Path
from typing import Any, NoReturn

from graphadv.registry import ATTACKS
from graphadv.settings import FLAG, Settings

_PYTHON_ONLY = ("loader", "callback")


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {message}\n")


def _value(text: str) -> Any:
    for kind in (int, float):
        with contextlib.suppress(ValueError):
            return kind(text)
    return None if text.lower() == "none" else text


def _add_input(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "data",
        help="a table of edges (with --nodes), an .npz file, or a Planetoid, TU or OGB data set's name or folder",
    )
    parser.add_argument("--nodes", type=Path, help="the table of nodes: id, features, and perhaps label and split")
    parser.add_argument(
        "--root", type=Path, default=Path("data"), help="where named data sets are kept (default: data)"
    )
    parser.add_argument("--largest-component", action="store_true", help="keep only that part of an .npz graph")
    parser.add_argument("--split", type=Path, help="a JSON file of row numbers or node ids under train, valid and test")
    parser.add_argument("--encoding", help="of tables that are not UTF-8, UTF-16 or Western European, such as cp1251")


def _add_settings(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("settings of train_fast", argument_default=argparse.SUPPRESS)
    for entry in fields(Settings):
        if entry.name in _PYTHON_ONLY:
            continue
        rules, text = entry.metadata["rules"], entry.metadata["meaning"]
        text += "".join(f" [{words}]" for words, _ in rules if words.startswith("'"))
        text += "" if entry.default is None else f" (default: {entry.default})"
        kind: dict[str, Any] = (
            {"action": argparse.BooleanOptionalAction} if FLAG in rules else {"type": _value, "metavar": "X"}
        )
        if entry.name == "undirected":
            text += "; on by default for a table of edges"
        group.add_argument(f"--{entry.name.replace('_', '-')}", help=text, **kind)


def _named_value(text: str) -> tuple[str, Any]:
    name, equals, value = text.partition("=")
    if not (name and equals):
        raise argparse.ArgumentTypeError(f"expected NAME=VALUE, such as epochs=50, not {text!r}")
    return name, {"true": True, "false": False}.get(value.lower(), _value(value))


def _add_evaluation(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--graphs", nargs="+", type=Path, default=[], help="attacked graphs, as SciPy .npz")
    parser.add_argument("--part", choices=("train", "valid", "test"), default="test", help="what to score")
    parser.add_argument(
        "--attack-options", nargs="+", type=_named_value, default=[], metavar="NAME=VALUE", help="such as rounds=60"
    )
    parser.add_argument("--out", type=Path, help="an image file for the plot")
    parser.add_argument("--json", type=Path, help="a file for the whole report")
    parser.add_argument("--save-graphs", type=Path, metavar="FOLDER", help="write the attacked graphs there")
    add = parser.add_argument_group("arguments of evaluate", argument_default=argparse.SUPPRESS).add_argument
    add("--attacks", nargs="*", choices=ATTACKS)
    add("--budgets", nargs="+", type=float, help="shares of the edges")
    add("--edits", nargs="+", type=int, help="for the attack on features: entries changed for each node")
    add("--local-budget", action="store_true", help="budgets are shares of the scored nodes' edges")
    add("--node-limit", type=int, help="the most flips that may touch one node")
    add("--new-edge-weight", type=float, help="by default, the heaviest weight there is")
    for name, kind in (("task", str), ("metric", str), ("fold", int), ("seed", int)):
        add(f"--{name}", type=kind, help="by default, that of training")
    add("--progress", action=argparse.BooleanOptionalAction, help="show a progress bar (default: True)")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="graphadv", description="Adversarial training of graph neural networks.")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("demo", help="train on a generated graph, beside plain training")

    train = commands.add_parser("train", help="train a model, and write it into a folder")
    _add_input(train)
    train.add_argument("--out", type=Path, required=True, help="folder for model.npz, metrics.json and curves.png")
    train.add_argument("--id-column", help="if it is not called id, node or node_id")
    train.add_argument("--label-column", help="if it is not called label, class, y or category")
    for option, columns in (("ignore", "no features"), ("numeric", "quantities"), ("categorical", "categories")):
        train.add_argument(
            f"--{option}", nargs="+", action="extend", default=[], metavar="COLUMN", help=f"columns that are {columns}"
        )
    train.add_argument(
        "--unlabelled", action="append", default=[], metavar="TEXT", help="a label that means none, such as NA"
    )
    train.add_argument("--day-first", action=argparse.BooleanOptionalAction, help="how to read a date like 01/02/2024")
    _add_settings(train)

    evaluate = commands.add_parser("evaluate", help="score a model under attack")
    predict = commands.add_parser("predict", help="write a model's predictions")
    for command in (evaluate, predict):
        command.add_argument("run", type=Path, help="the folder that train wrote, or a saved result")
        _add_input(command)
    _add_evaluation(evaluate)
    predict.add_argument("--out", type=Path, help="a .csv, .tsv or .parquet file; by default, standard output")
    for command in (train, evaluate, predict):
        command.add_argument("--overwrite", action="store_true", help="replace what is at --out")
    return parser


def say(kind: str, message: Any) -> None:
    print(f"graphadv: {kind}: {' '.join(str(message).split())}", file=sys.stderr)


def main(arguments: list[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: say("note", message)
        try:
            module = importlib.import_module(f"graphadv.cli.{options.command}")
            return int(module.run(options) or 0)
        except (ValueError, OSError, FloatingPointError, ImportError, MemoryError) as error:
            say("error", error)
            return 1
        except KeyboardInterrupt:
            say("error", "interrupted")
            return 130

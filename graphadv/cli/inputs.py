"""From the command line's arguments to data and models."""

import contextlib
import json
import sys
from argparse import Namespace
from pathlib import Path
from typing import Any

from graphadv.data.named import named_dataset
from graphadv.data.npz import read_npz
from graphadv.data.tables import Tables, Vocabulary, read_for_model
from graphadv.result import Result, load

_SPLIT_KEYS = {"idx_train": "train", "idx_val": "valid", "idx_test": "test"}  # Pro-GNN's names


def read_public(options: Namespace) -> Any:
    path = Path(options.data)
    path = path / "adj_full.npz" if (path / "adj_full.npz").exists() else path
    if path.suffix.lower() == ".npz":
        return read_npz(path, options.largest_component)
    if path.is_file():
        raise ValueError(f"{path} is taken for a table of edges, so --nodes must name the table of nodes")
    if options.largest_component:
        raise ValueError("--largest-component is for .npz files")
    with contextlib.redirect_stdout(sys.stderr):  # the loaders print, and predictions may go there
        return named_dataset(options.data, options.root)


def read_split(options: Namespace) -> dict[str, Any] | None:
    if options.split is None:
        return None
    try:
        found = dict(json.loads(options.split.read_bytes()))
    except (ValueError, TypeError) as error:
        raise ValueError(f"{options.split} is not a JSON object: {error}") from None
    return {_SPLIT_KEYS.get(key, key): ids for key, ids in found.items() if key != "attacked_test_nodes"}


def read_run(options: Namespace, labelled: bool) -> tuple[Result, Any, Tables | None]:
    """The model, and the data in the form that it was trained on."""
    result = load(options.run / "model.npz" if options.run.is_dir() else options.run)
    if ("vocabulary" in result.notes) != (options.nodes is not None):
        kind = (
            "was trained on tables, so it needs"
            if options.nodes is None
            else "was not trained on tables, so it cannot read"
        )
        raise ValueError(f"the model in {options.run} {kind} a table of edges with --nodes")
    if options.nodes is None:
        return result, read_public(options), None
    tables = read_for_model(Path(options.data), options.nodes, Vocabulary(**result.notes["vocabulary"]), labelled)
    result.model.undirected |= tables.pairs_once and not result.notes["directed"]
    return result, tables.data, tables


def check_free(path: Path | None, options: Namespace) -> None:
    if path is not None and path.exists() and not options.overwrite:
        raise ValueError(f"{path} exists already; choose another --out, or pass --overwrite")

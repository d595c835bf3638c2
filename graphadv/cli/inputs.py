"""From the command line's arguments to data and models."""

import contextlib
import sys
from argparse import Namespace
from pathlib import Path
from typing import Any

import numpy as np

from graphadv.data.named import named_dataset
from graphadv.data.npz import read_npz
from graphadv.data.tables import Tables, Vocabulary, read_for_model
from graphadv.storage.result import Result, load

TABLE_OPTIONS = ("id_column", "label_column", "ignore", "numeric", "categorical", "unlabelled", "day_first", "encoding")


def check_input_options(options: Namespace) -> None:
    """Refuse an option that would have no effect on this kind of data."""
    given = [name for name in TABLE_OPTIONS if getattr(options, name, None) not in (None, [])]
    if given and options.nodes is None:
        raise ValueError(f"--{given[0].replace('_', '-')} is for tables, which need --nodes")
    if options.largest_component and (options.nodes or _public_path(options).suffix.lower() != ".npz"):
        raise ValueError("--largest-component is for .npz files")
    try:
        "".encode(options.encoding or "utf-8")
    except LookupError:
        raise ValueError(f"--encoding {options.encoding} is unknown; try a name such as cp1251 or shift_jis") from None


def _public_path(options: Namespace) -> Path:
    path = Path(options.data)
    return path / "adj_full.npz" if (path / "adj_full.npz").exists() else path


def read_public(options: Namespace) -> Any:
    path = _public_path(options)
    if path.suffix.lower() == ".npz":
        return read_npz(path, options.largest_component)
    if path.is_file():
        raise ValueError(f"{path} is taken for a table of edges, so --nodes must name the table of nodes")
    with contextlib.redirect_stdout(sys.stderr):  # the loaders print, and predictions may go there
        return named_dataset(options.data, options.root)


def read_run(options: Namespace, labelled: bool) -> tuple[Result, Any, Tables | None]:
    """The model, and the data in the form that it was trained on."""
    check_input_options(options)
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
    vocabulary = Vocabulary.of(result.notes["vocabulary"])
    tables = read_for_model(Path(options.data), options.nodes, vocabulary, labelled, options.encoding)
    print(*tables.report, sep="\n", file=sys.stderr)
    if result.notes.get("undirected_if_listed_once") and not result.model.undirected:
        edge_index, nodes = tables.data.edge_index, len(tables.ids)
        source, target = edge_index[:, edge_index[0] != edge_index[1]].numpy()
        result.model.undirected = not np.isin(source * nodes + target, target * nodes + source).any()
    return result, tables.data, tables

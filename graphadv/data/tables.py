"""A user's own graph, from a table of nodes and a table of edges."""

import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
import torch
from torch import Tensor
from torch_geometric.data import Data

from graphadv.data.table import Table, plain, read_table
from graphadv.models.builtin import is_sparse

_ID = ("id", "node", "node_id")
_LABEL = ("label", "class", "y", "category")
_SOURCE, _TARGET = ("source", "src", "from"), ("target", "dst", "to")
_WEIGHT = ("weight", "edge_weight")
_PARTS = {"train_mask": ["train", "training"], "val_mask": ["valid", "val", "validation"], "test_mask": ["test"]}
_TOTALS = ("total", "totals", "grand total", "sum")
_PERHAPS_EMPTY = ["na", "nan", "n/a", "null", "none", "?", "-1"]


@dataclass(frozen=True)
class Vocabulary:
    """What turns tables into a model's input and its output into names. It is saved with the model."""

    id_column: str
    label_column: str
    unlabelled: str | None
    classes: list[str] | None  # None for regression
    features: list[str]
    center: list[float]
    spread: list[float]
    ids: list[str] | None  # of the training graph, if nodes have no features


@dataclass(frozen=True, eq=False)
class Tables:
    data: Data
    ids: pl.Series
    vocabulary: Vocabulary
    pairs_once: bool  # no edge has its reverse in the list


def read_for_training(
    edges: Path,
    nodes: Path,
    id_column: str | None = None,
    label_column: str | None = None,
    ignore: tuple[str, ...] = (),
    unlabelled: str | None = None,
    task: str | None = None,
) -> Tables:
    """Every column of `nodes` but the id, the label, `split` and those to `ignore` is a feature."""
    table = read_table(nodes, [plain(id_column)] if id_column else _ID)
    id_name = _required(table, [plain(id_column)] if id_column else _ID, "id", "--id-column")
    label = _required(table, [plain(label_column)] if label_column else _LABEL, "label", "--label-column")
    ignored = [_required(table, [plain(name)], "ignored", "--ignore") for name in ignore]
    features = sorted(name for name in table.columns if name not in (id_name, label, "split", *ignored))

    text = _label_text(table, label, unlabelled)
    names = text.drop_nulls().unique(maintain_order=True)
    values = names.str.replace(",", ".", literal=True).cast(pl.Float64, strict=False)
    numeric = values.null_count() == 0
    regression = task == "regression" or (task is None and numeric and not (values == values.round()).all())
    classes = None if regression else names.gather(values.arg_sort()).to_list() if numeric else sorted(names)
    if not regression:
        gist = values if numeric else names.str.normalize("NFKC").str.to_lowercase().str.strip_chars_end(".")
        respelled = text.is_in(names.filter(~gist.is_first_distinct()).implode())
        table.refuse(respelled, label, "an earlier row spells this label differently; spell them alike, or rename one")

    x, masks = _features(table, features), _masks(table)
    seen = x[~masks["test_mask"]] if masks else x
    center, spread = seen.mean(0), seen.std(0, correction=0) if seen.numel() else seen.sum(0)
    if is_sparse(x):  # scaled alone, so that it stays sparse
        center, spread = 0 * center, seen.abs().amax(0)
    vocabulary = Vocabulary(
        id_name,
        label,
        unlabelled,
        classes,
        features,
        center.tolist(),
        torch.where(spread > 0, spread, 1).tolist(),
        None if features else table.text(id_name).to_list(),
    )
    return _assemble(edges, table, vocabulary, x, labelled=True)


def read_for_model(edges: Path, nodes: Path, vocabulary: Vocabulary, labelled: bool) -> Tables:
    """A graph that may have new nodes, in any order, with the columns that the model learned from."""
    table = read_table(nodes, [vocabulary.id_column])
    needed = [vocabulary.id_column, *vocabulary.features, *[vocabulary.label_column] * labelled]
    if missing := [name for name in needed if name not in table.columns]:
        raise ValueError(f"{nodes} has no column {missing[0]!r}, which the model was trained with")
    return _assemble(edges, table, vocabulary, _features(table, vocabulary.features), labelled)


def _required(table: Table, names: Any, role: str, option: str) -> str:
    if (found := table.find(names, role)) is None:
        expected = " or ".join(map(repr, names))
        raise ValueError(
            f"{table.path} has no {role} column: expected {expected} among {table.columns[:8]}; see {option}"
        )
    return found


def _features(table: Table, names: list[str]) -> Tensor:
    columns = [table.numbers(name, "; leave out columns that are no features with --ignore") for name in names]
    return torch.from_numpy(np.stack(columns, 1)) if columns else torch.empty(len(table.frame), 0)


def _label_text(table: Table, column: str, unlabelled: str | None) -> pl.Series:
    text = _composed(table.text(column))
    if unlabelled is not None:
        return text.replace(unlabelled, None)
    doubtful = text.str.to_lowercase().is_in(_PERHAPS_EMPTY)
    if not text.filter(~doubtful.fill_null(True)).str.contains(r"^-?\d*[.,]\d*[1-9]").any():
        table.refuse(doubtful, column, "a label, or none? Pass it as --unlabelled, or pass --unlabelled '' to keep it")
    return text


def _masks(table: Table) -> dict[str, Tensor]:
    if "split" not in table.columns:
        return {}
    parts = table.text("split").str.to_lowercase()
    known = [word for words in _PARTS.values() for word in words]
    table.refuse(~parts.is_in(known), "split", "expected train, valid, test or nothing")
    return {name: torch.tensor(parts.is_in(words).fill_null(False).to_numpy()) for name, words in _PARTS.items()}


def _composed(text: pl.Series) -> pl.Series:
    """An accent is the same however it is encoded. Normalising is slow, and ASCII needs none."""
    return text if text.str.len_bytes().equals(text.str.len_chars()) else text.str.normalize("NFC")


def _positions(values: pl.Series, among: Any) -> pl.Series:
    """Where each value is in the list, or null."""
    values, among = _composed(values), _composed(pl.Series(among, dtype=pl.String))
    return values.replace_strict(among, pl.int_range(len(among), eager=True), default=None, return_dtype=pl.Int64)


def _labels(table: Table, vocabulary: Vocabulary) -> Tensor:
    column = vocabulary.label_column
    text = _label_text(table, column, vocabulary.unlabelled)
    if vocabulary.classes is None:
        cleaned = Table(table.path, table.frame.with_columns(text), table.separator, table.header)
        return torch.tensor(cleaned.numbers(column, gaps=True))
    found = _positions(text, vocabulary.classes)
    table.refuse(found.is_null() & text.is_not_null(), column, "the model was not trained on this class")
    return torch.tensor(found.fill_null(-1).to_numpy())


def _assemble(edges: Path, table: Table, vocabulary: Vocabulary, x: Tensor, labelled: bool) -> Tables:
    ids = table.text(vocabulary.id_column)
    if ids.is_empty():
        raise ValueError(f"{table.path} has no nodes")
    table.refuse(ids.is_null(), vocabulary.id_column, "every node needs an id")
    table.refuse(~_composed(ids).is_first_distinct(), vocabulary.id_column, "this id is on an earlier row too")
    if vocabulary.ids is None:
        center, spread = (
            torch.tensor(values, dtype=torch.float64) for values in (vocabulary.center, vocabulary.spread)
        )
        x = ((x - center) / spread).float()
    else:  # a new node has no feature at all, and is known by its neighbours
        known = torch.tensor(_positions(ids, vocabulary.ids).fill_null(-1).to_numpy())
        rows, size = (known >= 0).nonzero()[:, 0], (len(ids), len(vocabulary.ids))
        x = torch.sparse_coo_tensor(
            torch.stack([rows, known[rows]]), torch.ones(len(rows)), size, check_invariants=True
        )
    edge_index, weight = _edges(edges, ids, table.path)
    if ids[-1].lower().rstrip(":") in _TOTALS and not (edge_index == len(ids) - 1).any():
        cause = "this looks like a row of totals; remove it, or move it up if it is a node"
        table.refuse(ids == ids[-1], vocabulary.id_column, cause)
    data = Data(x=x, edge_index=edge_index, edge_weight=weight)
    if labelled:
        data.update({"y": _labels(table, vocabulary), **_masks(table)})
    source, target = edge_index[:, edge_index[0] != edge_index[1]].numpy()
    once = not pl.Series(source * len(ids) + target).is_in(pl.Series(target * len(ids) + source).implode()).any()
    return Tables(data, ids, vocabulary, once)


def _edges(path: Path, ids: pl.Series, nodes: Path) -> tuple[Tensor, Tensor | None]:
    table = read_table(path, _SOURCE + _TARGET)
    ends, weight = ([table.find(_SOURCE, "source"), table.find(_TARGET, "target")], table.find(_WEIGHT, "weight"))
    if None in ends:  # then the first two columns, under a header of other names or under none
        first = [cell.strip() for cell in table.header[:2]]
        if table.separator and any(cell in ids or cell.isdigit() for cell in first):
            table = read_table(path, (), header_is_data=True)
            weight = "2" if len(table.columns) == 3 else None
        if len(table.columns) != 2 + (weight is not None) or weight in table.columns[:2]:
            raise ValueError(
                f"{path}: cannot tell which of {table.header} are the two ends; name them 'source' and 'target'"
            )
        ends = list(table.columns[:2])
    if unused := [name for name in table.columns if name not in (*ends, weight)]:
        warnings.warn(f"{path}: column {unused[0]!r} is not used; weights go under 'weight'", stacklevel=2)
    found = []
    for column in map(str, ends):
        found.append(_positions(table.text(column), ids))
        table.refuse(found[-1].is_null(), column, f"there is no such node in {nodes}")
    edge_index = torch.from_numpy(np.stack([end.to_numpy() for end in found]))
    if weight is None:
        return edge_index, None
    values = table.numbers(weight)
    table.refuse(pl.Series(values < 0), weight, "weights cannot be negative")
    return edge_index, torch.tensor(values, dtype=torch.float32)

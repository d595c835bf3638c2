"""A user's own graph, from a table of nodes and a table of edges."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import polars as pl
import torch
from torch import Tensor
from torch_geometric.data import Data

from graphadv.data.dataset import SPARSE_BELOW
from graphadv.data.tables import features, labels
from graphadv.data.tables.edges import read_edges
from graphadv.data.tables.features import Feature
from graphadv.data.tables.parts import read_parts
from graphadv.data.tables.table import Table, composed, plain, positions, read_table

_ID = ("id", "node", "node_id")
_TOTALS = ("total", "totals", "grand total", "sum")
MASKS = {"train": "train_mask", "valid": "val_mask", "test": "test_mask"}


@dataclass(frozen=True)
class Vocabulary:
    """What turns tables into a model's input and its output into names. It is saved with the model."""

    id_column: str
    label_column: str
    unlabelled: list[str]
    classes: list[str] | None  # None for regression
    features: list[Feature]
    center: list[float]  # of each input that the features give
    spread: list[float]
    ids: list[str] | None  # of the training graph, if nodes have no features
    ignored: list[str] = field(default_factory=list)

    @classmethod
    def of(cls, stored: dict[str, Any]) -> Self:
        return replace(cls(**stored), features=[Feature(**feature) for feature in stored["features"]])


@dataclass(frozen=True, eq=False)
class Tables:
    data: Data  # with the edges as they are listed
    ids: pl.Series
    vocabulary: Vocabulary
    report: list[str]  # lines that say how each column was used

    @property
    def labelled(self) -> Tensor:
        return self.data.y >= 0 if self.vocabulary.classes else ~self.data.y.isnan()


def read_for_training(
    edges: Path,
    nodes: Path,
    *,
    id_column: str | None = None,
    label_column: str | None = None,
    ignore: Sequence[str] = (),
    numeric: Sequence[str] = (),
    categorical: Sequence[str] = (),
    unlabelled: Sequence[str] = (),
    day_first: bool | None = None,
    task: str | None = None,
    encoding: str | None = None,
) -> Tables:
    """Chooses the features and the classes. The options are those of `graphadv train`."""
    id_names = [plain(id_column)] if id_column else _ID
    table = read_table(nodes, [id_names], encoding)
    id_name = _required(table, id_names if id_column or table.find(_ID, "id") else [*_ID, "unnamed:_0"], "--id-column")
    label = _required(table, [plain(label_column)] if label_column else labels.NAMES, "--label-column")
    given = {id_name: "id"}
    for use, option, names in (
        ("label", "--label-column", [label]),
        ("not used: --ignore", "--ignore", ignore),
        ("number", "--numeric", numeric),
        ("category", "--categorical", categorical),
    ):
        for name in (_required(table, [plain(name)], option) for name in names):
            if given.setdefault(name, use) != use:
                raise ValueError(f"{option} names {name!r}, which already has another use ({given[name]})")
    ids = _ids(table, id_name)
    edge_index, weight, edge_report = _edges(edges, table, id_name, encoding)
    classes, markers = labels.choose(table, label, task, unlabelled)
    y = labels.encode(table, label, classes, markers)
    parts, uses = read_parts(table, [name for name in table.cells if name not in given])
    uses |= given | {label: f"label, {len(classes):,} classes" if classes else "label, a quantity"}
    uses[label] += f", none where it is {' or '.join(markers)}" * bool(markers)

    chosen = []
    for name in sorted(table.cells):
        if name not in uses or given.get(name) in ("number", "category"):
            found = features.choose(table, name, y, given.get(name), day_first)
            uses[name] = f"not used: {found}" if isinstance(found, str) else str(found)
            chosen += [] if isinstance(found, str) else [found]
    inputs = features.encode(table, chosen)
    if not numeric:
        features.check_not_only_ids(table, chosen, inputs)
    center, spread = features.scaling(inputs, chosen, ~parts.get("test", np.zeros(len(ids), bool)), SPARSE_BELOW)
    own_ids = None if chosen else ids.to_list()
    vocabulary = Vocabulary(
        id_name, label, markers, classes, chosen, center.tolist(), spread.tolist(), own_ids, list(map(plain, ignore))
    )
    data = _data(_x(inputs, ids, vocabulary), edge_index, weight, y, parts)
    report = _report(table, "nodes", uses)
    for part, mask in parts.items():
        if left_out := int(mask.sum() - data[MASKS[part]].sum()):
            report.append(f"  {left_out:,} of the {mask.sum():,} {part} nodes have no label, and are not scored")
    return Tables(data, ids, vocabulary, report + edge_report)


def read_for_model(
    edges: Path, nodes: Path, vocabulary: Vocabulary, labelled: bool, encoding: str | None = None
) -> Tables:
    """A graph that may have new nodes, in any order, with the columns that the model learned from."""
    table = read_table(nodes, [[vocabulary.id_column]], encoding)
    id_name, label = vocabulary.id_column, vocabulary.label_column
    if id_name not in table.cells and id_name in (*_ID, "unnamed:_0"):
        id_name = table.find(_ID, "id") or ("unnamed:_0" if "unnamed:_0" in table.cells else id_name)
    needed = [id_name, *(feature.column for feature in vocabulary.features), *[label] * labelled]
    if missing := [name for name in needed if name not in table.cells]:
        raise ValueError(f"{nodes} has no column {missing[0]!r}, which the model was trained with")
    ids = _ids(table, id_name)
    edge_index, weight, report = _edges(edges, table, id_name, encoding)
    x = _x(features.encode(table, vocabulary.features, later=True), ids, vocabulary)
    y = labels.encode(table, label, vocabulary.classes, vocabulary.unlabelled) if labelled else None
    parts = read_parts(table, sorted(table.cells.keys() - {*needed, *vocabulary.ignored}))[0] if labelled else {}
    return Tables(_data(x, edge_index, weight, y, parts), ids, vocabulary, report)


def _required(table: Table, names: Collection[str], option: str) -> str:
    if (found := table.find(names, option.strip("-").removesuffix("-column"))) is None:
        expected = " or ".join(repr(name) for name in names if name != "unnamed:_0" or len(names) == 1)
        raise ValueError(f"{table.path} has no column {expected} among {list(table.cells)[:8]}; see {option}")
    return found


def _ids(table: Table, column: str) -> pl.Series:
    ids = table.text(column)
    if ids.is_empty():
        raise ValueError(f"{table.path} has no nodes")
    table.refuse(ids.is_null(), column, "every node needs an id")
    table.refuse(~composed(ids).is_first_distinct(), column, "this id is on an earlier row too")
    return ids


def _edges(path: Path, nodes: Table, column: str, encoding: str | None) -> tuple[np.ndarray, Any, list[str]]:
    ids = nodes.text(column)
    edge_index, weight, table, uses = read_edges(path, ids, nodes.path, encoding)
    if ids[-1].lower().rstrip(":") in _TOTALS and not (edge_index == len(ids) - 1).any():
        cause = "this looks like a row of totals; remove it, or move it up if it is a node"
        nodes.refuse(ids == ids[-1], column, cause)
    return edge_index, weight, _report(table, "edges", uses)


def _x(inputs: list[np.ndarray], ids: pl.Series, vocabulary: Vocabulary) -> Tensor:
    if vocabulary.ids is not None:  # a new node has no feature at all, and is known by its neighbours
        known = torch.tensor(positions(ids, vocabulary.ids).fill_null(-1).to_numpy())
        rows, size = (known >= 0).nonzero()[:, 0], (len(ids), len(vocabulary.ids))
        return torch.sparse_coo_tensor(
            torch.stack([rows, known[rows]]), torch.ones(len(rows)), size, check_invariants=True
        )
    x = np.empty((len(inputs), len(ids)), np.float32)
    for row, values, center, spread in zip(x, inputs, vocabulary.center, vocabulary.spread, strict=True):
        row[:] = np.nan_to_num((values - center) / spread)  # a gap is at the center
    return torch.from_numpy(x).t().contiguous()


def _data(x: Tensor, edge_index: np.ndarray, weight: Any, y: Any, parts: dict[str, np.ndarray]) -> Data:
    data = Data(x=x, edge_index=torch.from_numpy(edge_index))
    data.edge_weight = None if weight is None else torch.tensor(weight, dtype=torch.float32)
    if y is not None:
        data.y, labelled = torch.tensor(y), ~np.isnan(y) if y.dtype.kind == "f" else y >= 0
        data.update({MASKS[part]: torch.tensor(mask & labelled) for part, mask in parts.items()})
    return data


def _report(table: Table, rows: str, uses: dict[str, str]) -> list[str]:
    groups = defaultdict(list)
    for name in table.cells:
        groups[uses[name]].append(table.header.get(name, "").strip() or name)
    western = ", read as Western European text (see --encoding)" * str(table.encoding).startswith(("sloppy", "mac"))
    lines = [f"{table.path}: {len(table.rows):,} {rows}{western}"]
    for use, names in groups.items():
        shown = names[:8] if len(names) > 30 else names
        lines.append(f"  {', '.join(shown)}{f' and {len(names) - 8:,} more' * (shown != names)} -> {use}")
    return lines

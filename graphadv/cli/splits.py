"""The `--split` file, and the split that a model trained from tables keeps by node id."""

import hashlib
import json
import warnings
from collections import Counter
from pathlib import Path
from typing import Any

import polars as pl
import torch
from torch import Tensor

from graphadv.data.tables import Tables
from graphadv.data.tables.parts import WORDS
from graphadv.data.tables.table import positions

_PARTS = {word: part for part, words in WORDS.items() for word in words}
Split = dict[str, Any]


def read_split(path: Path | None) -> Split | None:
    """For each part, a list of row numbers, of node ids, or of a flag for each row."""
    if path is None:
        return None
    try:
        found = json.loads(path.read_bytes(), object_pairs_hook=tuple)
    except ValueError as error:
        raise ValueError(f"{path} is not JSON: {error}") from None
    if not isinstance(found, tuple):
        raise ValueError(f"{path} must hold a JSON object with the keys train, valid and test")
    split: Split = {}
    for key, members in found:
        if key == "attacked_test_nodes":  # this and idx_train are Pro-GNN's names
            continue
        part = _PARTS.get(key.strip().lower().removeprefix("idx_"))
        if part is None or part in split:
            raise ValueError(f"{path}: the keys must be train, valid and test, each at most once, but it has {key!r}")
        if not isinstance(members, list):
            raise ValueError(f"{path}: {key} must be a list, not {members!r:.40}")
        members = [int(m) if isinstance(m, float) and m.is_integer() else m for m in members]
        usual = Counter(map(type, members)).most_common(1)
        for member in members:
            if type(member) is not usual[0][0] or not isinstance(member, int | str | list):
                raise ValueError(f"{path}: {key} has {member!r}; expected only row numbers, or only node ids in quotes")
        split[part] = members
    if not any(split.values()):
        raise ValueError(f"{path} names no node")
    return split


def to_rows(split: Split | None, tables: Tables | None) -> Split | None:
    """Node ids become row numbers."""
    if split is None:
        return None
    rows, nodes = dict(split), len(tables.ids) if tables else 0
    for part, members in split.items():
        if members and isinstance(members[0], str):
            if tables is None:
                raise ValueError(f"--split has the id {members[0]!r}, but only tables have ids; give row numbers")
            found = positions(pl.Series(members).str.strip_chars(), tables.ids)
            if found.has_nulls():
                raise ValueError(f"--split has {members[found.is_null().arg_true()[0]]!r}, but no node has that id")
            rows[part] = found.to_list()
        elif nodes and (wrong := [m for m in members if isinstance(m, int) and not 0 <= m < nodes]):
            raise ValueError(f"--split has {wrong[0]}, which is no row counted from 0; put node ids in quotes")
    return rows


def _digest(split: Split | None) -> str:
    return hashlib.sha256(json.dumps(split, sort_keys=True).encode()).hexdigest()


def remembered(rows: dict[str, Tensor], tables: Tables, given: Split | None) -> dict[str, Any]:
    """What `to_score` needs, as plain values for a result's notes."""
    rows = {part: ids[tables.labelled[ids]] for part, ids in rows.items()}
    ids = {part: tables.ids.gather(found.numpy()).to_list() for part, found in rows.items()}
    return ids | {"test_labels": tables.data.y[rows["test"]].tolist(), "file": _digest(given)}


def rows_of(ids: list[str], tables: Tables) -> Tensor:
    """The row of each id, or -1."""
    return torch.tensor(positions(pl.Series(ids, dtype=pl.String), tables.ids).fill_null(-1).to_numpy())


def to_score(own: dict[str, Any], tables: Tables, given: Split | None) -> Split:
    """The model's own test nodes, wherever their rows now are, unless the user names others or the graph is another."""
    rows, labels = rows_of(own["test"], tables), torch.tensor(own["test_labels"], dtype=tables.data.y.dtype)
    present = (rows >= 0) & tables.labelled[rows]
    same_graph = bool(present.any()) and torch.equal(tables.data.y[rows[present]], labels[present])
    mask = getattr(tables.data, "test_mask", None)
    if same_graph and (given is None or _digest(given) == own["file"]):
        if not present.all():
            warnings.warn(f"only {present.sum():,} of the model's {len(rows):,} test nodes are here", stacklevel=2)
        if mask is not None and (others := int(mask.sum() - mask[rows[present]].sum())):
            warnings.warn(f"the model's own test nodes are scored, not {others:,} others; see --split", stacklevel=2)
        return {"test": rows[present]}

    if (named := to_rows(given, tables)) is not None:
        test = torch.tensor(named.get("test", []))
    elif mask is not None:
        test = mask
    else:
        raise ValueError(
            "the model has no test nodes here, or they have other labels; "
            "name the nodes to score in a split column or with --split"
        )
    if test.dim() != 1:
        raise ValueError("--split must have a flat list under test")
    test = test.nonzero()[:, 0] if test.dtype == torch.bool else test.long()
    trained = torch.isin(test, rows_of(own["train"], tables)) & (test >= 0)
    if trained.any():
        message = f"{trained.sum():,} of the {len(test):,} nodes to score have the id of one that the model trained on"
        if same_graph or trained.all():
            raise ValueError(f"{message}, such as {tables.ids[int(test[trained][0])]!r}; name other nodes with --split")
        warnings.warn(f"{message}, and are left out", stacklevel=2)
    return {"test": test[~trained]}

"""A table of edges, as positions in the table of nodes."""

from pathlib import Path

import numpy as np
import polars as pl

from graphadv.data.tables.table import Table, positions, read_table
from graphadv.data.tables.values import numbers

_ROLES = {
    "source": ("source", "src", "from", "source_id", "fromnodeid"),
    "target": ("target", "dst", "to", "target_id", "tonodeid"),
    "weight": ("weight", "edge_weight", "weights"),
}


def _columns(table: Table) -> dict[str, str | None]:
    """Ends without a known name are the other columns, in their order."""
    found = {role: table.find(names, role) for role, names in _ROLES.items()}
    others = [name for name in table.cells if name not in found.values()]
    unnamed = [role for role in ("source", "target") if found[role] is None]
    if len(others) > len(unnamed):  # a data frame's row numbers, or a spreadsheet's margin
        others = [name for name in others if not name.startswith("unnamed:")]
    if unnamed and len(others) != len(unnamed):
        header = list(table.cells)
        raise ValueError(f"{table.path}: cannot tell which of {header} are the two ends; name them source and target")
    return found | dict(zip(unnamed, others, strict=False))


def read_edges(
    path: Path, ids: pl.Series, nodes: Path, encoding: str | None
) -> tuple[np.ndarray, np.ndarray | None, Table, dict[str, str]]:
    """The two ends, the weights if there are any, the table, and the use of each of its columns."""

    def is_edge(cells: list[str]) -> bool:
        return any(cell in ids or cell.isdigit() for cell in cells[:2])

    table = read_table(path, [_ROLES["source"], _ROLES["target"]], encoding, is_edge)
    if table.header:
        columns = _columns(table)
    else:
        filled = [name for name, cells in table.cells.items() if cells.count()]
        columns = dict(zip(_ROLES, filled, strict=False)) if len(filled) in (2, 3) else _columns(table)
    roles = {column: role for role, column in columns.items() if column}
    ends = []
    for column in (str(columns["source"]), str(columns["target"])):
        ends.append(positions(table.text(column), ids))
        table.refuse(ends[-1].is_null(), column, f"there is no such node in {nodes}")
    weight = None
    if (name := columns.get("weight")) is not None:
        weight = numbers(table, name)
        table.refuse(pl.Series(np.isnan(weight)), name, "expected a number")
        table.refuse(pl.Series(weight < 0), name, "weights cannot be negative")
    uses = {name: roles.get(name, "not used: weights go under 'weight'") for name in table.cells}
    return np.stack([end.to_numpy() for end in ends]), weight, table, uses

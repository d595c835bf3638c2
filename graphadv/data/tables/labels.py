"""The label column: classes or a quantity, and the cells that mean no label."""

import unicodedata
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np
import polars as pl

from graphadv.data.tables.table import Table, composed, positions
from graphadv.data.tables.values import MISSING, kind_of, numbers

NAMES = ("label", "class", "y", "category")
_FEW = 20  # distinct values that are classes without further evidence
_NO_LABEL = (*MISSING, "unlabelled", "unlabeled")
_COULD_BE_A_CLASS = ("na", "nat", "none", "-", "unknown")  # among words
_SENTINELS = (-9999, -999, -100, -99, -9, 99, 255, 999, 9999)
_DOUBT = "a label, or none? Pass it as --unlabelled, or pass --unlabelled '' to keep it"


def _gist(label: str) -> float | str:
    """What the spellings of one label have in common."""
    label = unicodedata.normalize("NFKC", label).lower().replace("\u2212", "-")
    with suppress(ValueError):
        if np.isfinite(value := float(label.replace(",", "."))):
            return value
    return label.rstrip(".")


def _without(table: Table, column: str, names: Sequence[str]) -> Table:
    text = composed(table.text(column))
    return replace(table, cells=table.cells | {column: text.set(text.is_in(list(names)).fill_null(False), None)})


def _markers(gists: set[float | str], quantity: bool) -> tuple[set[float | str], set[float | str]]:
    """The values that surely mean no label, and those that may."""
    words: set[float | str] = {gist for gist in gists if gist in _NO_LABEL}
    values = {gist for gist in gists if isinstance(gist, float)}
    if len(words) + len(values - {-1}) < len(gists - {-1}):  # classes with names
        doubtful = words & set(_COULD_BE_A_CLASS)
        return (words - doubtful) | (values if values == {-1} else set()), doubtful
    far = {v for v in values & set(_SENTINELS) if all(abs(v) > 4 * abs(other) for other in values - {v})}
    far = {value for value in far if value < 0 or len(values) > 2}
    negative = {value for value in values - far if value < 0}
    if len(negative) == 1 and len(values - far) > 2 and (not quantity or negative <= {-1, *_SENTINELS}):
        far |= negative
    usual = {-1, *_SENTINELS} if values - far != {0, 1} else set(_SENTINELS)  # -1, 0 and 1 may be three classes
    sure = {value for value in far & usual if value < 0 and not quantity}
    return words | sure, set(far - sure)


def choose(table: Table, column: str, task: str | None, given: Sequence[str]) -> tuple[list[str] | None, list[str]]:
    """The names of the classes, or None for a quantity, and the texts that mean no label."""
    text = composed(table.text(column))
    gists = {name: _gist(name) for name in text.drop_nulls().unique(maintain_order=True)}
    markers = set(map(_gist, given))
    values = {gist for gist in gists.values() if isinstance(gist, float)} - markers
    quantity = task == "regression" or any(not value.is_integer() for value in values)
    sure, doubtful = _markers(set(gists.values()) - markers, quantity)
    if not given:
        table.refuse(text.is_in([name for name, gist in gists.items() if gist in doubtful]), column, _DOUBT)
    if "" not in given:
        markers |= sure
    unlabelled = [name for name, gist in gists.items() if gist in markers]
    gists = {name: gist for name, gist in gists.items() if gist not in markers}
    if len(gists) < 2:
        found = f"only {next(iter(gists))!r}" if gists else "no label"
        raise ValueError(f"{table.path}: {column} has {found}; training needs at least two different labels")
    if task == "regression":
        return None, unlabelled
    if task is None and _is_quantity(_without(table, column, unlabelled), column, list(gists.values())):
        return choose(table, column, "regression", given)  # where fewer numbers are sure to be markers
    firsts = {gist: name for name, gist in reversed(gists.items())}
    respelled = text.is_in([name for name, gist in gists.items() if firsts[gist] != name])
    table.refuse(respelled, column, "an earlier row spells this label differently; spell them alike, or rename one")
    if task == "binary" and len(gists) > 2:
        raise ValueError(f"{table.path}: {column} has {len(gists)} classes, and --task binary needs two")
    numeric = all(isinstance(gist, float) for gist in gists.values())
    return sorted(gists, key=lambda name: gists[name] if numeric else name), unlabelled


def _is_quantity(table: Table, column: str, gists: list[float | str]) -> bool:
    values = [gist for gist in gists if isinstance(gist, float)]
    if len(values) == len(gists) and any(not value.is_integer() for value in values):
        return True
    if len(gists) <= _FEW or column in ("class", "category"):
        return False
    numeric, rows = kind_of(table, column) == "number", table.cells[column].count()
    if numeric and (len(values) < len(gists) or rows < 5 * len(gists)):
        return True  # too few rows for each to be a class
    numbered = numeric and min(values) in (0, 1) and max(values) - min(values) == len(gists) - 1
    if (numbered and column in NAMES) or (not numeric and rows >= 2 * len(gists)):
        return False
    raise ValueError(
        f"{table.path}: {column} has {len(gists):,} different values in {rows:,} rows; "
        "pass --task regression if it is a quantity, or --task multiclass if they are classes"
    )


def encode(table: Table, column: str, classes: list[str] | None, unlabelled: list[str]) -> np.ndarray:
    """Class numbers with -1 for no label, or values with NaN."""
    text, markers = composed(table.text(column)), {*map(_gist, unlabelled), *(_NO_LABEL if classes else ())}
    names = text.drop_nulls().unique().to_list() if markers else []
    if classes is None:
        return numbers(_without(table, column, [name for name in names if _gist(name) in markers]), column)
    codes = dict.fromkeys(markers, -1) | {_gist(name): at for at, name in enumerate(classes)}
    found = pl.Series([codes.get(_gist(name)) for name in names], dtype=pl.Int64).gather(positions(text, names))
    table.refuse(found.is_null() & text.is_not_null(), column, "the model was not trained on this class")
    return found.fill_null(-1).to_numpy()

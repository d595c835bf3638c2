"""The training, validation and test nodes, from a column of words or from a mask column for each."""

import numpy as np
import polars as pl

from graphadv.data.tables.table import Table
from graphadv.data.tables.values import kind_of, numbers

WORDS = {"train": ["train", "training"], "valid": ["valid", "val", "validation", "dev"], "test": ["test", "testing"]}
_KNOWN = [word for words in WORDS.values() for word in words]


def _names_parts(cells: pl.Series) -> bool:
    if cells.dtype != pl.String or str(cells.drop_nulls().first()).lower() not in _KNOWN:
        return False
    words = cells.str.to_lowercase()
    return words.is_in(_KNOWN).all() and words.is_in(WORDS["train"]).any()


def _is_mask(table: Table, column: str) -> bool:
    return kind_of(table, column) == "number" and set(np.nan_to_num(numbers(table, column))) <= {0, 1}


def read_parts(table: Table, columns: list[str]) -> tuple[dict[str, np.ndarray], dict[str, str]]:
    """A mask for each part, or none, and the use of those of `columns` that describe a split."""
    worded = [name for name in columns if name == "split" or _names_parts(table.cells[name])]
    masks = {
        name: part
        for part, words in WORDS.items()
        for name in (form.format(word) for word in words for form in ("{}_mask", "is_{}", "{}"))
        if name in columns and _is_mask(table, name)
    }
    masks = masks if "train" in masks.values() else {}  # alone, "valid" or "is_test" is a feature
    uses = dict.fromkeys([*worded, *masks], "not used: another split")
    if masks and "split" not in worded:
        named = {part: name for name, part in reversed(masks.items())}
        parts = {part: numbers(table, name) == 1 for part, name in named.items()}
        table.refuse(
            pl.Series(np.sum(list(parts.values()), 0) > 1), named["train"], "the masks put this node into two parts"
        )
        return parts, uses | dict.fromkeys(named.values(), "split")
    if not worded:
        return {}, uses
    column = "split" if "split" in worded else table.find(worded, "split") or ""
    words = table.text(column).str.to_lowercase()
    table.refuse(~words.is_in(_KNOWN), column, "expected train, valid, test or nothing")
    return {part: words.is_in(WORDS[part]).fill_null(False).to_numpy() for part in WORDS}, uses | {column: "split"}

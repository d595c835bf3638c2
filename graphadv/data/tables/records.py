"""Delimited text as rows of cells."""

import csv
import io
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path

import numpy as np
import polars as pl

TOP = 50  # rows in which the separator and the header are looked for
_SEPARATORS = "\t;,| "


def stripped(cells: pl.Series) -> pl.Series:
    return cells.str.strip_chars().replace("", None)


def _records(text: str, separator: str) -> Iterator[list[str]]:
    lines = (line.strip(" \n") + "\n" for line in io.StringIO(text)) if separator == " " else io.StringIO(text)
    return csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)


def dialect(text: str) -> tuple[str, int]:
    """The separator that gives the most rows one number of cells, and that number."""
    votes: Counter[tuple[str, int]] = Counter()
    for separator in _SEPARATORS:
        rows = (row for row in _records(text[: 1 << 22], separator) if any(row) and row[0][:1] not in ("#", "%"))
        with suppress(csv.Error):
            votes.update((separator, len(row)) for row in islice(rows, TOP) if len(row) > 1)
    return max(votes, key=votes.__getitem__, default=(",", 1))


def split_cells(path: Path, text: str, separator: str) -> tuple[pl.Series, np.ndarray]:
    """All cells end to end, and how many each row has."""
    if '"' not in text and separator != " ":  # several times as fast
        lines = pl.read_csv(f"line\n{text}\n".encode(), separator="\0", quote_char=None, schema={"line": pl.String})
        split = lines["line"].fill_null("").str.split(separator)
        return stripped(split.explode()), split.list.len().to_numpy().astype(np.int64)
    chunks, cells, widths = [], [], []
    try:
        for row in _records(text + "\n", separator):
            cells += row or [""]
            widths.append(len(row) or 1)
            if len(cells) > 1 << 20:  # Python's strings take far more memory
                chunks.append(pl.Series(cells))
                cells = []
    except csv.Error as error:
        raise ValueError(f"{path}, row {len(widths) + 1}: a quote is not closed where its cell ends: {error}") from None
    return stripped(pl.concat([*chunks, pl.Series(cells, dtype=pl.String)], rechunk=True)), np.array(widths)

"""One CSV, TSV or Parquet file as a table whose every row knows where it came from."""

import csv
import re
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import polars as pl

ROW = "\0row"  # the column with each row's line in the file
_SEPARATORS = ("\t", ";", ",", "|", " ")
_EMPTY_OR_COMMENT = r'^[\s,;|"]*$|^\s*"?(#([\s#,;|!=-]|$)|% )'
_PREAMBLE = 50  # lines that may come before the header


def plain(name: str) -> str:
    """A column's name, whatever its letter case and spacing."""
    return re.sub(r"[\s_-]+", "_", name.strip().lower())


@dataclass(frozen=True, eq=False)
class Table:
    path: Path
    frame: pl.DataFrame
    separator: str | None  # None for Parquet
    header: list[str]  # as typed

    @property
    def columns(self) -> list[str]:
        return self.frame.columns[1:]

    def refuse(self, wrong: pl.Series, column: str, cause: str) -> None:
        """Raise for the first row where `wrong` is true."""
        if wrong.any():
            at = wrong.arg_true()[0]
            value = self.frame[column][at]
            found = "is empty" if value in (None, "") else repr(value)
            raise ValueError(f"{self.path}, row {self.frame[ROW][at]}: {column} {found}: {cause}")

    def find(self, names: Collection[str], role: str) -> str | None:
        found = [column for column in self.columns if column in names]
        if len(found) > 1:
            raise ValueError(f"{self.path}: both {found[0]!r} and {found[1]!r} could be the {role} column; rename one")
        return found[0] if found else None

    def text(self, column: str) -> pl.Series:
        """As typed, without the spaces around it. An empty cell is null."""
        values = self.frame[column]
        if values.dtype.is_float():  # whole numbers become floats wherever a column has gaps
            values = values.fill_nan(None)
            values = values.cast(pl.Int64) if (values == values.round()).all() else values
        return values.cast(pl.String).str.strip_chars().replace("", None)

    def numbers(self, column: str, hint: str = "", gaps: bool = False) -> np.ndarray:
        values = self.frame[column]
        if not (values.dtype.is_numeric() or values.dtype == pl.Boolean):
            values = self.text(column).str.to_lowercase().replace(["true", "false"], ["1", "0"])
            commas = values.str.contains(",", literal=True)
            if self.separator != "," and commas.any() and not values.str.contains(".", literal=True).any():
                if values.filter(commas).str.contains(r"^-?[1-9]\d{0,2},\d{3}$").all():
                    self.refuse(commas, column, "the comma could mark decimals or thousands; use a point, or none")
                values = values.str.replace(",", ".", literal=True)
        found = values.cast(pl.Float64, strict=False)
        wrong = ~found.is_finite().fill_null(False)
        self.refuse(wrong & values.is_not_null() if gaps else wrong, column, f"expected a number{hint}")
        return found.to_numpy()


def read_table(path: Path, known: Collection[str], header_is_data: bool = False) -> Table:
    """The header is the first line that names one of the `known` columns, or else the first line."""
    try:
        if path.suffix.lower() in (".parquet", ".pq"):
            frame, separator = pl.read_parquet(path.read_bytes()).with_row_index(ROW, 1), None
            header = frame.columns[1:]
        else:
            frame, separator, header = _read_text(path, known, header_is_data)
    except UnicodeDecodeError as error:
        row = error.object.count(b"\n", 0, error.start) + 1
        raise ValueError(f"{path}, row {row}: this is not UTF-8 text; save the file as CSV UTF-8") from None
    except (pl.exceptions.PolarsError, csv.Error) as error:
        raise ValueError(f"{path} cannot be read as a table: {str(error).splitlines()[0]}") from None
    names = [str(at) if header_is_data else plain(name) for at, name in enumerate(header)]
    if twice := [name for name in names if name and names.count(name) > 1]:
        raise ValueError(f"{path}: the header has {twice[0]!r} twice")
    # A column without a name is a spreadsheet's margin or a data frame's row numbers, unless ids are missing.
    names = [name or ("" if at or set(names) & set(known) - {"label"} else "id") for at, name in enumerate(names)]
    kept = [pl.col(old).alias(new) for old, new in zip(frame.columns[1:], names, strict=True) if new]
    return Table(path, frame.select(ROW, *kept), separator, header)


def _cells(line: str, separator: str) -> list[str]:
    return next(
        csv.reader(
            [line.strip() if separator == " " else line], delimiter=separator, skipinitialspace=separator != "\t"
        )
    )


def _read_text(path: Path, known: Collection[str], header_is_data: bool) -> tuple[pl.DataFrame, str, list[str]]:
    line = pl.col("line")
    lines = pl.DataFrame({"line": [path.read_text("utf-8-sig")]}).select(line.str.split("\n").explode())
    lines = lines.with_row_index(ROW, 1).filter(~line.str.contains(_EMPTY_OR_COMMENT))
    top = lines["line"].head(_PREAMBLE).to_list()
    if not top:
        raise ValueError(f"{path} has no rows")
    named = (
        (at, separator)
        for at, text in enumerate(top)
        for separator in _SEPARATORS[:-1] + ((" ",) if len(_cells(text, " ")) == len(_cells(top[-1], " ")) else ())
        if len(cells := _cells(text, separator)) > 1
        and set(map(plain, cells)) & set(known)
        and len(_cells(top[min(at + 1, len(top) - 1)], separator)) > 1
    )
    usual = next((s for s in _SEPARATORS if len(_cells(top[-1], s)) > 1), ",")
    first = next(
        at
        for at, text in enumerate(top)
        if not text.startswith("#") or at == len(top) - 1 or len(_cells(text, usual)) > 1
    )
    start, separator = (first, usual) if header_is_data else next(named, (first, usual))
    header, body = _cells(top[start], separator), lines[start + (not header_is_data) :]
    if separator == " ":
        body = body.with_columns(line.str.strip_chars().str.replace_all(" +", " "))
    elif separator != "\t":
        body = body.with_columns(line.str.replace_all(f'{separator} "', f'{separator}"', literal=True))

    # "#name" with the header's number of cells is a row, as an id may begin that way.
    count = line.str.replace_all(r'"[^"]*"', "").str.count_matches(separator, literal=True) + 1
    odd = body.with_columns(cells=count).filter(pl.col("cells") != len(header))
    comments = odd.filter(line.str.starts_with("#"))
    for row, text, cells in odd.filter(~line.str.starts_with("#")).head(1).iter_rows():
        cause = (
            "a quote is not closed on its line"
            if text.count('"') % 2
            else f"it has {cells} cells, and the header has {len(header)}"
        )
        raise ValueError(f"{path}, row {row}: {cause}")
    body = body.filter(~pl.col(ROW).is_in(comments[ROW].to_list()))
    schema = {str(at): pl.String for at in range(len(header))}
    joined = body["line"].str.join("\n")[0].encode()
    frame = (
        pl.read_csv(joined, has_header=False, separator=separator, schema=schema)
        if joined
        else pl.DataFrame(schema=schema)
    )
    return frame.insert_column(0, body[ROW]), separator, header

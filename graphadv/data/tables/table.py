"""One CSV, TSV or Parquet file as a table whose every row knows where it came from."""

import fileinput
import re
import zlib
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

import ftfy
import numpy as np
import polars as pl

from graphadv.data.tables.records import TOP, dialect, split_cells, stripped


def plain(name: str) -> str:
    """A column's name, whatever its letter case and spacing."""
    return re.sub(r"[\s_-]+", "_", name.strip().lower())


@dataclass(frozen=True, eq=False)
class Table:
    path: Path
    cells: dict[str, pl.Series]  # by plain name; text is stripped, and null where empty
    header: dict[str, str]  # each name as typed; empty if the file has no header
    rows: np.ndarray  # as a spreadsheet numbers them
    encoding: str | None = None  # None for Parquet

    def refuse(self, wrong: pl.Series, column: str, cause: str) -> None:
        """Raise for the first row where `wrong` is true."""
        if wrong.any():
            at = wrong.arg_true()[0]
            found = "is empty" if (value := self.cells[column][at]) is None else repr(value)
            raise ValueError(f"{self.path}, row {self.rows[at]}: {column} {found}: {cause}")

    def find(self, names: Collection[str], role: str) -> str | None:
        found = [column for column in self.cells if column in names]
        if len(found) > 1:
            raise ValueError(f"{self.path}: both {found[0]!r} and {found[1]!r} could be the {role} column; rename one")
        return found[0] if found else None

    def text(self, column: str) -> pl.Series:
        values = self.cells[column]
        if values.dtype.is_float():  # whole numbers become floats wherever a column has gaps
            values = values.fill_nan(None)
            values = values.cast(pl.Int64) if ((values == values.round()) & (values.abs() < 2**63)).all() else values
        return values.cast(pl.String)


def composed(text: pl.Series) -> pl.Series:
    """An accent is the same however it is encoded. Normalising is slow, and ASCII needs none."""
    return text if text.str.len_bytes().equals(text.str.len_chars()) else text.str.normalize("NFC")


def positions(values: pl.Series, among: Sequence[str] | pl.Series) -> pl.Series:
    """Where each value first is in the list, or null."""
    known = composed(pl.Series(among, dtype=pl.String)).to_frame("key").with_row_index("at").unique("key", keep="first")
    return composed(values).replace_strict(known["key"], known["at"], default=None, return_dtype=pl.Int64)


def read_table(
    path: Path,
    roles: Sequence[Collection[str]],
    encoding: str | None = None,
    is_data: Callable[[list[str]], bool] = lambda cells: False,
) -> Table:
    """The header is the first row with a name for each of `roles`, or else the first row, unless that `is_data`."""
    try:
        with fileinput.hook_compressed(path, "rb") as file:
            raw = file.read()
        if raw.startswith(b"PAR1") and raw.endswith(b"PAR1"):
            columns = [part for column in pl.read_parquet(raw) for part in _flat(column)]
            return _table(path, [column.name for column in columns], columns, np.arange(len(columns[0])) + 1, None)
        encoding = encoding or ("ascii" if raw.isascii() else None)  # guessing takes as long as parsing
        text, encoding = (raw.decode(encoding), encoding) if encoding else ftfy.guess_bytes(raw)
    except (pl.exceptions.PolarsError, UnicodeError, EOFError, zlib.error) as error:
        raise ValueError(f"{path} cannot be read as a table: {str(error).splitlines()[0]}") from None
    if "\0" in text:
        raise ValueError(f"{path} is not text; save it as CSV, TSV or Parquet, perhaps compressed as .gz or .bz2")
    text = text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
    separator, width = dialect(text)
    cells, widths = split_cells(path, text, separator)
    starts = widths.cumsum() - widths
    first = cells.gather(starts).fill_null("")
    # "#name" with a row's number of cells is a row, as an id may begin that way.
    remark = first.str.contains("^[#%]$" if separator == " " else r"^[#%]\s").to_numpy()
    remark = remark | (first.str.contains("^[#%]").to_numpy() & (widths != width))
    rows = np.flatnonzero(np.logical_or.reduceat(cells.is_not_null().to_numpy(), starts) & ~remark)
    if not len(rows):
        raise ValueError(f"{path} has no rows")

    def names(row: int) -> list[str]:
        found = cells.slice(starts[row], widths[row]).fill_null("").to_list()
        return (found[1:] if separator == " " else [found[0][1:], *found[1:]]) if remark[row] else found

    def has_roles(row: int) -> list[bool]:
        return [len(names(row)) == width and any(plain(name) in role for name in names(row)) for role in roles]

    top = next((row for row in rows[:TOP] if all(has_roles(row))), None)
    if top is None and rows[0] and any(has_roles(rows[0] - 1)):  # NumPy and SNAP write the header as a comment
        top = rows[0] - 1
    if top is None and not is_data(names(rows[0])):
        top = rows[0]
    header, rows = ([], rows) if top is None else (names(top), rows[rows > top])
    width = len(header) or width
    for row in rows[widths[rows] != width][:1]:
        raise ValueError(f"{path}, row {row + 1}: it has {widths[row]} cells, and the table has {width} columns")
    starts = starts[rows]
    return _table(path, header, [cells.gather(starts + at) for at in range(width)], rows + 1, encoding)


def _table(path: Path, header: list[str], columns: list[pl.Series], rows: np.ndarray, encoding: str | None) -> Table:
    names = [plain(name) or f"unnamed:_{at}" for at, name in enumerate(header)]  # as pandas calls them
    names = [name + "_" * (not header[at] and name in names[at + 1 :]) for at, name in enumerate(names)]
    names = names or [f"column_{at + 1}" for at in range(len(columns))]
    if twice := [name for name, count in Counter(names).items() if count > 1]:
        raise ValueError(f"{path}: the header has {twice[0]!r} twice")
    return Table(path, dict(zip(names, columns, strict=True)), dict(zip(names, header, strict=False)), rows, encoding)


def _flat(column: pl.Series) -> list[pl.Series]:
    """A Parquet column of vectors or records gives a column for each member."""
    if column.dtype == pl.Struct:
        members = {name: column.struct.field(name) for name in column.struct.fields}
    elif column.dtype.is_nested():
        lists = column.arr.to_list() if column.dtype == pl.Array else column
        longest = lists.list.len().fill_null(0).to_numpy().max(initial=0)
        members = {str(at): lists.list.get(at, null_on_oob=True) for at in range(longest)}
    else:
        return [column if column.dtype.is_numeric() else stripped(column.cast(pl.String))]
    return [part for name, member in members.items() for part in _flat(member.alias(f"{column.name}_{name}"))]

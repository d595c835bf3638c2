"""Numbers and dates, as spreadsheets and people write them."""

import re
from datetime import UTC, datetime
from weakref import WeakKeyDictionary

import numpy as np
import polars as pl
from dateutil import parser

from graphadv.data.tables.table import Table

MISSING = ("na", "n/a", "#n/a", "<na>", "nan", "nat", "null", "\\n", "none", "?", "-", "unknown")
_BOOLEANS = {"true": "1", "false": "0", "yes": "1", "no": "0"}
_NUMBERS = {  # by decimal mark
    mark: rf"^[+-]?([1-9]\d{{0,2}}([{other} ']\d{{3}})+|\d*)([{mark}]\d*)?(e[+-]?\d+)?$" for mark, other in (".,", ",.")
}
_AMOUNT = r"^[(\p{Sc}+-]*\s?\.?\d[\d.,' ]*(e[+-]?\d+| \p{L}{1,4}| ?[%\p{Sc}])?[)-]?$"
_MONTH = "(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
_EITHER_ORDER = r"^(\d\d?)[-/](\d\d?)[-/](?:\d{4}|\d\d)\b"
_DOTTED = r"^\d\d?\.\d\d?\.\d{4}\b"  # always day first
_DATE = (
    rf"^\d{{4}}[-/.]\d\d?[-/.]\d\d?(\D|$)|{_EITHER_ORDER}|{_DOTTED}|^(\d\d?[ -]{_MONTH}|{_MONTH} \d\d?),?[ -]\d{{2,4}}"
)
_SHOWN: WeakKeyDictionary[Table, set[str]] = WeakKeyDictionary()  # the decimal marks that a file's columns prove


def _present(text: pl.Series) -> pl.Series:
    """In lower case and plain characters, and null where a word stands for a gap."""
    text = text.str.normalize("NFKC").str.to_lowercase().str.replace("\u2212", "-", literal=True)
    return text.set(text.is_in(MISSING).fill_null(False), None)


def kind_of(table: Table, column: str) -> str:
    """What most of the column's cells are: "number", "date" or "text". Booleans are numbers."""
    cells = table.cells[column]
    if cells.cast(pl.Float64, strict=False).null_count() == cells.null_count():
        return "number"
    text = _present(cells).drop_nulls()
    if text.is_in(list(_BOOLEANS)).all():
        return "number"
    shares = {kind: text.str.contains(pattern).sum() for kind, pattern in (("date", _DATE), ("number", _AMOUNT))}
    return next((kind for kind, count in shares.items() if 2 * count > len(text)), "text")


def _marks(text: pl.Series) -> list[str]:
    """The decimal marks with which the most cells are numbers."""
    fits = {mark: text.str.contains(pattern).sum() for mark, pattern in _NUMBERS.items()}
    return [mark for mark in fits if fits[mark] == max(fits.values())]


def _decimal_mark(table: Table, column: str, text: pl.Series) -> str:
    """A column of cells like 1,500 or 1.500 follows the file's other numbers."""
    if len(marks := _marks(text)) == 1 or not text.str.contains("[.,]").any():
        return marks[0]
    if (shown := _SHOWN.get(table)) is None:
        texts = (_present(cells) for cells in table.cells.values() if cells.dtype == pl.String)
        fitting = ([mark for mark in _NUMBERS if cells.str.contains(_NUMBERS[mark]).all()] for cells in texts)
        shown = _SHOWN[table] = {marks[0] for marks in fitting if len(marks) == 1}
    if len(shown) != 1:
        doubtful = text.str.contains("[.,]" if shown else ",")
        table.refuse(doubtful, column, "the mark could be for decimals or thousands; write 1500 or 1.5")
    return next(iter(shown), ".")


def numbers(table: Table, column: str, hint: str = "", thousands_points: bool = True) -> np.ndarray:
    """Finite values, and NaN for gaps. Without `thousands_points`, 1.500 is one and a half in any file."""
    cells = table.cells[column]
    found = cells.cast(pl.Float64, strict=False)
    grouped = thousands_points and cells.dtype == pl.String and cells.str.contains(_NUMBERS[","]).all()
    if found.null_count() > cells.null_count() or (grouped and cells.str.contains(".", literal=True).any()):
        cells = _present(cells).replace(_BOOLEANS)
        mark = _decimal_mark(table, column, cells)
        table.refuse(~cells.str.contains(_NUMBERS[mark]), column, f"expected a number{hint}")
        digits = cells.str.replace_all(rf"[^\de+{mark}-]", "").str.replace(mark, ".", literal=True)
        found = digits.cast(pl.Float64, strict=False)
    table.refuse(found.is_infinite() | (found.is_null() & cells.is_not_null()), column, f"expected a number{hint}")
    return found.to_numpy()


def day_comes_first(table: Table, column: str, otherwise: bool | None) -> bool | None:
    """The order of dates like 01/02/2024, from those with a day above 12."""
    parts = [table.text(column).str.extract(_EITHER_ORDER, group).cast(pl.Int64) for group in (1, 2)]
    day_first, month_first = (part > 12 for part in parts)
    if day_first.any():
        table.refuse(month_first, column, "other dates in this column have the day first")
        return True
    if month_first.any():
        return False
    if otherwise is None:
        table.refuse(parts[0] != parts[1], column, "is the day or the month first? Pass --day-first or --no-day-first")
    return otherwise


def days(table: Table, column: str, day_first: bool | None, hint: str = "") -> np.ndarray:
    """Days since 1970, and NaN for gaps. A time without a zone is in UTC."""
    day_first = day_comes_first(table, column, day_first)

    def parsed(cell: str) -> float | None:
        try:
            if not re.match(_DATE, cell):
                return None
            if re.match(r"\d{4}-\d\d-\d\d([t ][\d:.+z-]+)?$", cell):  # far faster
                moment = datetime.fromisoformat(cell.upper())
            else:
                swapped = re.match(_DOTTED, cell) or (day_first and re.match(_EITHER_ORDER, cell))
                moment = parser.parse(cell.upper(), dayfirst=bool(swapped))
        except (ValueError, OverflowError):
            return None
        return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp() / 86400

    text = _present(table.text(column))
    found = text.map_elements(parsed, pl.Float64)
    table.refuse(found.is_null() & text.is_not_null(), column, f"expected a date, such as 2024-01-31{hint}")
    return found.to_numpy()

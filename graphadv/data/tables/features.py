"""Which columns of a node table are features, and how each becomes numbers."""

import re
import warnings
from dataclasses import dataclass, field

import numpy as np
import polars as pl

from graphadv.data.tables.table import Table, composed, positions
from graphadv.data.tables.values import day_comes_first, days, kind_of, numbers

MAX_CATEGORIES = 100  # of one column
_EVIDENCE = 20  # rows or expected ties below which a pattern may be chance
_BOOKKEEPING = (
    r"unnamed:_[\d._]+|#|\.\.\.\d+|index|idx|level_\d+|_index_level_\d+_|row_?(id|no|nr|num|number|index)?"
    r"|mask|(k_?|cv_)?fold|split_?\d+|(is_)?(train|training|val|valid|validation|test)_mask_?\d*"
)
_IDENTIFIER = r"(^|[\W_])(?i:id|idx|uuid|guid|key|code)([\W_]\d+)?$|[a-z](Id|ID)$|^(?i:id)[\W_]"
_HINT = "; fix the cell, or name the column in --categorical or --ignore"


@dataclass(frozen=True)
class Feature:
    column: str
    kind: str = "number"  # or "date" or "category"
    gaps: bool = False  # a number or date has a second input, which is 1 where it is missing
    categories: list[str] = field(default_factory=list)  # each has an input; any other value sets none
    day_first: bool | None = None
    thousands_points: bool = True

    @property
    def indicators(self) -> list[bool]:
        """For each of its inputs, whether that is a 0/1 flag, which is not rescaled."""
        return [True] * len(self.categories) if self.kind == "category" else [False] + [True] * self.gaps

    def __str__(self) -> str:
        return "categories" if self.kind == "category" else self.kind + ", with gaps" * self.gaps


def choose(table: Table, column: str, y: np.ndarray, kind: str | None, day_first: bool | None) -> Feature | str:
    """The column's encoding, or why it is no feature. A `kind` that the user gave is followed."""
    forced = kind is not None
    if not forced and re.fullmatch(_BOOKKEEPING, column):
        return "row numbers or a mask"
    coded = not forced and re.search(_IDENTIFIER, table.header[column].strip())
    kind = kind or kind_of(table, column)
    cells = table.cells[column]
    padded = not forced and kind == "number" and cells.dtype == pl.String and cells.str.contains(r"^0\d+$").any()
    if kind in ("text", "category") or coded or padded:  # codes are no quantities
        values = composed(table.text(column))
        counts = values.drop_nulls().to_frame("value").group_by("value").len().filter(pl.col("len") > (not forced))
        if not forced and 2 * counts["len"].sum() < values.count():
            return "ids or free text"
        commonest = counts.sort("len", "value", descending=[True, False])["value"].head(MAX_CATEGORIES)
        feature = Feature(column, "category", categories=sorted(commonest))
    else:
        feature = Feature(column, kind, day_first=day_comes_first(table, column, day_first) if kind == "date" else None)
        values = pl.Series(_quantities(table, feature)).fill_nan(None)
        feature = Feature(column, kind, values.has_nulls(), day_first=feature.day_first)
    distinct = values.n_unique()
    if forced:
        return feature
    if distinct == 1:
        return "the same in every row"
    if feature.kind == "number" and _counts_rows(values.drop_nulls().to_numpy()):
        return "row numbers or ids"
    return "a copy of the label" if _copies(values, distinct, y) else feature


def _could_be_ids(values: np.ndarray) -> bool:
    return len(values) > _EVIDENCE and bool((values == values.round()).all()) and len(np.unique(values)) == len(values)


def _counts_rows(values: np.ndarray) -> bool:
    """They rise from row to row, or lie so close together that measurements would have had many ties."""
    if not _could_be_ids(values):
        return False
    return bool((np.diff(values) > 0).all() or (1 / np.diff(np.sort(values))).sum() >= _EVIDENCE)


def check_not_only_ids(table: Table, chosen: list[Feature], inputs: list[np.ndarray]) -> None:
    """Beside real features a stray id is noise. As the only one, it would replace the nodes' own embeddings."""
    if chosen and all(feature.kind == "number" for feature in chosen) and all(map(_could_be_ids, inputs)):
        raise ValueError(
            f"{table.path}: {chosen[0].column} has another whole number in every row; "
            "name it in --ignore if it is an id, or in --numeric if it is a quantity"
        )


def _copies(values: pl.Series, distinct: int, y: np.ndarray) -> bool:
    """Whether the column and the classes determine each other, as a class's name and its number do."""
    if y.dtype.kind == "f":
        known = ~np.isnan(y)
        return values.dtype.is_float() and known.sum() >= _EVIDENCE and (values.to_numpy() == y)[known].all()
    if not 0 <= distinct - (y.max() + 1) <= 1:  # one more value may mark the unlabelled
        return False
    pairs = pl.DataFrame({"value": values, "y": y}).filter(y >= 0)
    return len(pairs) >= _EVIDENCE and pairs.n_unique() == pairs["value"].n_unique() == pairs["y"].n_unique()


def _quantities(table: Table, feature: Feature) -> np.ndarray:
    if feature.kind == "date":
        return days(table, feature.column, feature.day_first, _HINT)
    return numbers(table, feature.column, _HINT, feature.thousands_points)


def _one_hot(table: Table, feature: Feature, later: bool) -> np.ndarray:
    """A value that is none of the categories as typed may be one in another letter case, or 7.0 for 7."""
    text, names = table.text(feature.column), pl.Series(feature.categories, dtype=pl.String)
    found = positions(text, names)
    if found.null_count() > text.null_count():
        folded = [part.str.normalize("NFKC").str.to_lowercase().str.replace(r"\.0*$", "") for part in (text, names)]
        found = found.fill_null(positions(*folded))
    if later and len(others := text.filter(found.is_null()).drop_nulls()):
        warnings.warn(
            f"{table.path}: {feature.column} has a rare or new value, such as {others[0]!r}, in {len(others):,} rows; "
            "it counts as a gap",
            stacklevel=2,
        )
    return found.fill_null(-1).to_numpy() == np.arange(len(names))[:, None]


def encode(table: Table, features: list[Feature], later: bool = False) -> list[np.ndarray]:
    """The values of each input before scaling, with NaN for gaps."""
    inputs: list[np.ndarray] = []
    for feature in features:
        if feature.kind == "category":
            inputs.extend(_one_hot(table, feature, later))
        else:
            values = _quantities(table, feature)
            inputs += [values, np.isnan(values)] if feature.gaps else [values]
    return inputs


def scaling(inputs: list[np.ndarray], features: list[Feature], seen: np.ndarray, sparse_below: float) -> np.ndarray:
    """The center and spread of each input, from the rows that are `seen`. A mostly-zero table stays so."""
    filled = [np.count_nonzero(values) / len(values) for values in inputs]
    sparse = sum(filled) < sparse_below * len(inputs)
    scales = np.tile([0.0, 1.0], (len(inputs), 1))
    for at, flag in enumerate(flag for feature in features for flag in feature.indicators):
        if not flag and len(values := inputs[at][seen & ~np.isnan(inputs[at])]):
            center, spread = (0, abs(values).max()) if sparse and filled[at] < 0.5 else (values.mean(), values.std())
            scales[at] = center, spread if np.ptp(values) else 1
    return scales.T

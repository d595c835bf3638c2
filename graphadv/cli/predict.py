"""`graphadv predict`."""

import io
import sys
import warnings
from argparse import Namespace
from typing import Any

import polars as pl
import torch
from torch import Tensor

from graphadv.cli.inputs import read_run
from graphadv.cli.outputs import check_output
from graphadv.data.reading import read_inputs
from graphadv.loaders.graphs import collate
from graphadv.nn.builtin import BuiltIn
from graphadv.storage.files import replacing

_PARQUET = (".parquet", ".pq")
_FORMULA = r"^[=@\t\r]|^[+-].*[^\d.]"  # what a spreadsheet would run; a signed number is not


def run(options: Namespace) -> None:
    check_output(options.out, options, (".csv", ".tsv", ".txt", "", *_PARQUET))
    result, data, tables = read_run(options, labelled=False)
    assert isinstance(result.model, BuiltIn)
    out = _outputs(result.model, data)
    columns: dict[str, Any] = {"id": range(len(out)) if tables is None else tables.ids}
    classes = result.classes if tables is None else tables.vocabulary.classes
    task = result.settings["task"]
    if task == "multiclass" or (task == "binary" and classes):
        probabilities = (out if out.shape[1] > 1 else torch.cat([0 * out, out], 1)).softmax(1)
        confidence, best = probabilities.max(1)
        columns["prediction"] = best.numpy() if classes is None else pl.Series(classes).gather(best.numpy())
        columns["confidence"] = confidence.double().round(decimals=4).numpy()
        # After a prefix, no class's name is a formula or the name of another column.
        names = (f"probability_{name}" for name in classes or range(probabilities.shape[1]))
        columns |= dict(zip(names, probabilities.t().numpy(), strict=True))
    else:
        values = (out.sigmoid() if task == "binary" else out).t().numpy()
        columns |= {"prediction" + (f"_{at}" if len(values) > 1 else ""): row for at, row in enumerate(values)}
    frame = pl.DataFrame(columns)
    if options.out is None:
        sys.stdout.write(_text(frame, ","))
        return
    check_output(options.out, options)  # it may have appeared meanwhile
    ending = options.out.suffix.lower()
    with replacing(options.out) as partial, partial.open("wb") as file:
        if ending in _PARQUET:
            frame.write_parquet(buffer := io.BytesIO())  # Polars has errors of its own for a full disk
            file.write(buffer.getbuffer())
        else:
            file.write(_text(frame, "\t" if ending == ".tsv" else ",").encode())


@torch.no_grad()
def _outputs(model: BuiltIn, data: Any) -> Tensor:
    dataset = read_inputs(data)
    dataset.check_level(model.config.graph_level)
    if dataset.node_ptr is None:
        return model(dataset.x, dataset.edge_index, dataset.edge_weight, edge_attr=dataset.edge_attr)
    batches = (collate(dataset, ids) for ids in torch.arange(len(dataset.node_ptr) - 1).split(512))
    return torch.cat([model.output(model.run(model.graph(*inputs).view())) for inputs in batches])


def _text(frame: pl.DataFrame, separator: str) -> str:
    text = pl.col(pl.String)
    guarded = frame.with_columns(pl.when(text.str.contains(_FORMULA)).then("'" + text).otherwise(text).name.keep())
    if not guarded.equals(frame):
        warnings.warn(
            "text that a spreadsheet would run got a leading '; .parquet output keeps it as it is", stacklevel=1
        )
    return guarded.write_csv(separator=separator, quote_style="non_numeric")

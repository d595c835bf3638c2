"""`graphadv predict`."""

import sys
import warnings
from argparse import Namespace
from typing import Any

import polars as pl
import torch
from torch import Tensor

from graphadv.cli.inputs import check_free, read_run
from graphadv.data.problem import read_inputs
from graphadv.feeds.graphs import collate
from graphadv.models import BuiltIn

_FORMULA = r"^[=@\t\r]|^[+-].*[^\d.]"  # what a spreadsheet would run; a signed number is not


def run(options: Namespace) -> None:
    check_free(options.out, options)
    result, data, tables = read_run(options, labelled=False)
    assert isinstance(result.model, BuiltIn)
    out = _outputs(result.model, data)
    columns: dict[str, Any] = {"id": range(len(out)) if tables is None else tables.ids}
    classes = None if tables is None else tables.vocabulary.classes
    task = result.settings["task"]
    if task == "multiclass" or (task == "binary" and classes):
        confidence, best = (out if out.shape[1] > 1 else torch.cat([0 * out, out], 1)).softmax(1).max(1)
        columns["prediction"] = best.numpy() if classes is None else pl.Series(classes).gather(best.numpy())
        columns["confidence"] = confidence.double().round(decimals=4).numpy()
    else:
        values = (out.sigmoid() if task == "binary" else out).t().numpy()
        columns |= {"prediction" + (f"_{at}" if len(values) > 1 else ""): row for at, row in enumerate(values)}
    _write(pl.DataFrame(columns), options)


@torch.no_grad()
def _outputs(model: BuiltIn, data: Any) -> Tensor:
    problem = read_inputs(data)
    if problem.graph_level != model.plan.graph_level:
        kind = "many graphs" if model.plan.graph_level else "the nodes of one graph"
        raise ValueError(f"the model predicts for {kind}, which this data is not")
    if problem.node_ptr is None:
        return model(problem.x, problem.edge_index, problem.edge_weight)
    batches = (collate(problem, ids)[0] for ids in torch.arange(len(problem.node_ptr) - 1).split(512))
    return torch.cat([model.output(model.run(model.scene(*inputs))) for inputs in batches])


def _write(frame: pl.DataFrame, options: Namespace) -> None:
    ending = "" if options.out is None else options.out.suffix.lower()
    if ending in (".parquet", ".pq"):
        frame.write_parquet(options.out)
        return
    text = pl.col(pl.String)
    guarded = frame.with_columns(pl.when(text.str.contains(_FORMULA)).then("'" + text).otherwise(text).name.keep())
    if not guarded.equals(frame):
        warnings.warn(
            "text that a spreadsheet would run got a leading '; .parquet output keeps it as it is", stacklevel=1
        )
    written = guarded.write_csv(options.out, separator="\t" if ending == ".tsv" else ",", quote_style="non_numeric")
    sys.stdout.write(written or "")

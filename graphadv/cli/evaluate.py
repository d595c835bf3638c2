"""`graphadv evaluate`."""

from argparse import Namespace
from dataclasses import replace
from pathlib import Path
from typing import Any

import scipy.sparse as sp
import torch
from matplotlib.backend_bases import FigureCanvasBase
from torch_geometric.utils import to_scipy_sparse_matrix

from graphadv import evaluate
from graphadv.attacks.report import Robustness
from graphadv.attacks.scored import parts_played
from graphadv.cli.inputs import read_run
from graphadv.cli.outputs import check_output
from graphadv.cli.splits import read_split, rows_of, to_rows, to_score
from graphadv.data.split import PARTS
from graphadv.data.tables import Tables
from graphadv.registry import ATTACKS
from graphadv.storage.files import replacing

_PASSED = (
    *("attacks", "budgets", "edits", "local_budget", "node_limit", "new_edge_weight"),
    *("task", "metric", "fold", "seed", "progress"),
)


def run(options: Namespace) -> None:
    check_output(options.out, options, [f".{kind}" for kind in FigureCanvasBase.get_supported_filetypes()])
    check_output(options.json, options)
    _check_folder(options)
    if missing := [path for path in options.graphs if not path.is_file()]:
        raise ValueError(f"--graphs names {missing[0]}, which is no file")
    given = read_split(options.split)
    result, data, tables = read_run(options, labelled=True)
    own = result.notes.get("split") if tables else None
    if own and tables and options.part == "test":
        split: Any = to_score(own, tables, given)
    else:
        split = to_rows(given or (own and {options.part: own[options.part]}), tables)
    if tables and split is None and "test_mask" not in data:
        raise ValueError("this model does not record its test nodes; name them with --split, or train it again")
    chosen = {"seed": result.settings["seed"]} | {name: getattr(options, name) for name in _PASSED if name in options}
    report = evaluate(
        result.model, data, graphs={str(path): path for path in options.graphs}, split=split, nodes=options.part,
        attack_options=dict(options.attack_options), keep_graphs=options.save_graphs is not None, **chosen,
    )  # fmt: skip
    if own and tables and report.seen is None:  # the rows have moved, but the ids tell
        report = replace(report, seen=_seen_by_id(split[options.part], own, tables, result.settings["inductive"]))
    print(report := _with_names(report, tables))
    for path, write in ((options.json, report.save), (options.out, report.plot)):
        if path is not None:
            check_output(path, options)  # it may have appeared meanwhile
            write(path)
    for (attack, budget), graph in report.graphs.items():
        _save_graph(graph, options.save_graphs / f"{attack}_{budget}", options)


def _check_folder(options: Namespace) -> None:
    if (folder := options.save_graphs) is not None:
        for path in [folder / "graph.npz", *(path for name in ATTACKS for path in folder.glob(f"{name}_*.npz"))]:
            check_output(path, options)


def _seen_by_id(scored: Any, own: dict[str, Any], tables: Tables, inductive: bool) -> dict[str, int] | None:
    """None if some are in no part of the model's split, as they may be new or just have been unlabelled."""
    parts, scored = {part: rows_of(own[part], tables) for part in PARTS}, torch.as_tensor(scored)
    scored = scored.nonzero()[:, 0] if scored.dtype == torch.bool else scored
    scored = scored[tables.labelled[scored]]
    known = torch.isin(scored, torch.cat(list(parts.values()))).all()
    return parts_played(scored, parts, inductive, graph_level=False) if known else None


def _with_names(report: Robustness, tables: Tables | None) -> Robustness:
    """The classes as the table spells them."""
    if tables is None or not (names := tables.vocabulary.classes) or report.settings["task"] != "multiclass":
        return report
    rows, references = (
        [row | {"classes": {names[at]: score for at, score in row["classes"].items()}} for row in each]
        for each in (report.rows, report.references)
    )
    return replace(report, rows=rows, references=references)


def _save_graph(graph: Any, stem: Path, options: Namespace) -> None:
    """The edges as `--graphs` reads them, and beside them the features if the attack changed those."""
    matrices = {".npz": to_scipy_sparse_matrix(graph.edge_index, graph.edge_weight, graph.num_nodes).tocsr()}
    if graph.features_changed:
        x = graph.x.to_sparse_coo().coalesce()
        matrices["_x.npz"] = sp.csr_array((x.values().numpy(), tuple(x.indices().numpy())), tuple(x.shape))
    for ending, matrix in matrices.items():
        check_output(path := Path(f"{stem}{ending}"), options)
        with replacing(path) as partial:
            sp.save_npz(partial, matrix)

"""Through OGB's own loader and evaluator, on small files in its layout."""

import runpy
import sys

import numpy as np
import pytest
import torch

from graphadv.data.named import ogb_dataset
from graphadv.data.synthetic import planted_graph
from graphadv.registry import TASKS, part
from tests.helpers import ROOT, train

nodes, graphs = pytest.importorskip("ogb.nodeproppred"), pytest.importorskip("ogb.graphproppred")
DATA = planted_graph(200, features=7, classes=3, signal=0.6)


@pytest.fixture(autouse=True)
def no_download_and_no_question(monkeypatch):
    monkeypatch.setattr("urllib.request.urlopen", pytest.fail)
    monkeypatch.setattr("builtins.input", pytest.fail)


def write(root, name, split):
    folder, masks = root / name.replace("-", "_"), (DATA.train_mask, DATA.val_mask, DATA.test_mask)
    files = {
        f"split/{split}/{key}": mask.nonzero() for key, mask in zip(("train", "valid", "test"), masks, strict=True)
    }
    files |= {"raw/edge": DATA.edge_index.t(), "raw/node-feat": DATA.x, "raw/node-label": DATA.y}
    files |= {"raw/num-node-list": [200], "raw/num-edge-list": [DATA.num_edges], "raw/node_year": DATA.y}
    for file, values in files.items():
        (folder / file).parent.mkdir(parents=True, exist_ok=True)
        np.savetxt(folder / f"{file}.csv.gz", np.asarray(values), "%.9g", ",")
    (folder / "RELEASE_v1.txt").touch()
    return folder


def test_both_kinds_of_data_set_go_straight_in_and_score_as_ogb_does(tmp_path):
    write(tmp_path, "ogbn-arxiv", "time")
    result = train(ogb_dataset("ogbn-arxiv", tmp_path), epochs=20)
    assert result.history == train(DATA, epochs=20).history
    assert result.history == train(nodes.NodePropPredDataset("ogbn-arxiv", str(tmp_path)), epochs=20).history
    predicted = result.model(DATA.x, DATA.edge_index).argmax(1, keepdim=True)
    theirs = nodes.Evaluator("ogbn-arxiv").eval(
        {"y_true": DATA.y[DATA.test_mask, None], "y_pred": predicted[DATA.test_mask]}
    )
    assert result.metrics["test"] == pytest.approx(theirs["acc"])


@pytest.mark.parametrize(
    ("name", "kind"), [("ogbg-moltox21", "binary"), ("ogbg-molpcba", "binary"), ("ogbg-molesol", "regression")]
)
def test_metrics_equal_ogbs(name, kind):
    evaluator = graphs.Evaluator(name)
    out, y = torch.randn(2, 50, evaluator.num_tasks).round(decimals=1).double()
    if kind == "binary":
        y = (y + out > 1).double().masked_fill(torch.rand(y.shape) < 0.3, torch.nan)
        y[:, 0], y[:, 1], y[:, 2] = 1, 0, torch.nan
    theirs = evaluator.eval({"y_true": y, "y_pred": out})[evaluator.eval_metric]
    assert part(TASKS[kind])(y.shape[1], evaluator.eval_metric).score(out, y) == pytest.approx(theirs)


@pytest.mark.parametrize("file", ["raw/node-feat.csv.gz", "RELEASE_v1.txt"])
def test_an_incomplete_folder_is_named_and_kept(tmp_path, file):
    folder = write(tmp_path, "ogbn-arxiv", "time")
    (folder / file).unlink()
    before = sorted(folder.rglob("*.gz"))
    with pytest.raises(ValueError, match=f"{file} is missing"):
        ogb_dataset("ogbn-arxiv", tmp_path)
    assert sorted(folder.rglob("*.gz")) == before


@pytest.mark.parametrize(("name", "split"), [("ogbn-arxiv", "time"), ("ogbn-products", "sales_ranking")])
def test_examples(tmp_path, monkeypatch, name, split):
    write(tmp_path, name, split)
    monkeypatch.setattr(sys, "argv", ["example", str(tmp_path), "8"])
    result = runpy.run_path(ROOT / "examples" / f"{name.replace('-', '_')}.py")["result"]
    assert result.metrics["test"] > 0.6

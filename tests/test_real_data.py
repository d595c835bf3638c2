import shutil
import statistics
import sys
from unittest import mock

import numpy as np
import pytest
import torch

import graphadv
from bench import datasets
from bench.accuracy import baselines, precision
from graphadv.cli import main
from graphadv.data.reading import edges_of
from graphadv_kernels import Adjacency, Graph
from tests.helpers import assert_close, train

pytestmark = pytest.mark.usefixtures("data_root")


def test_defaults_on_cora():
    data, attacked = datasets.prognn("cora"), {"meta": datasets.attacked("cora", "meta", 0.25)}
    reports = [
        graphadv.evaluate(train(data, epochs=None, seed=seed).model, data, [], graphs=attacked) for seed in range(5)
    ]
    assert statistics.mean(report.score() for report in reports) >= 0.850
    assert statistics.mean(report.score("meta") for report in reports) >= 0.845


def test_defaults_on_a_poisoned_graph_beat_a_plain_gcn():
    data = datasets.prognn("cora")
    data.edge_index = datasets.attacked("cora", "meta", 0.25)
    plain = train(data, epochs=None, model="gcn", lam=0)
    assert train(data, epochs=None).metrics["test"] > max(plain.metrics["test"] + 0.1, 0.75)


def test_a_rare_class_withstands_poisoning_too():
    data = datasets.prognn("cora")
    data.y, data.edge_index = (data.y == 0).long(), datasets.attacked("cora", "meta", 0.25)
    ours, undefended = (train(data, epochs=None, metric="ap", **off).metrics["test"] for off in ({}, {"own_loss": 0}))
    assert ours > undefended + 0.03


def test_defaults_where_the_classes_show_in_the_degrees():
    with pytest.warns(UserWarning, match="validates far better"):
        assert train(datasets.node_task("squirrel_filtered"), epochs=None).metrics["test"] > 0.413


def test_bf16_reaches_the_objective_of_fp32_where_it_is_the_default():
    found = precision.reached(datasets.prognn("cora"), 50, model="gcn")
    assert min(found["0.5 0.5 objective"], found["0.01 0.5 objective"]) >= 0.97


@pytest.fixture
def deeprobust_cora(data_root, tmp_path, monkeypatch):
    package = pytest.importorskip("deeprobust.graph.data")
    monkeypatch.setattr("urllib.request.urlretrieve", pytest.fail)
    for file in (data_root / "deeprobust").glob("cora*"):
        shutil.copyfile(file, tmp_path / file.name)
    root = f"{tmp_path}/"
    attacked = {
        kind: package.PrePtbDataset(root, "cora", kind, level) for kind, level in (("meta", 0.25), ("nettack", 5.0))
    }
    return package.Dataset(root, "cora", setting="prognn"), attacked


def test_deeprobusts_objects_go_straight_in(deeprobust_cora, data_root):
    dataset, attacked = deeprobust_cora
    result = train(dataset)
    assert result.history == train(datasets.prognn("cora")).history
    graphs = attacked | {"matrix": attacked["meta"].adj, "file": data_root / "deeprobust/cora_meta_adj_0.25.npz"}
    clean, meta, nettack, *same = graphadv.evaluate(result.model, dataset, [], graphs=graphs).rows
    assert clean["accuracy"] == result.metrics["test"]
    assert meta["budget"] == pytest.approx(0.25, abs=0.001)
    assert 0 < nettack["flips"] <= 5 * len(attacked["nettack"].target_nodes)
    assert [row["accuracy"] for row in same] == [meta["accuracy"]] * 2


def test_jaccard_and_svd_clean_the_graph_as_deeprobusts_do(deeprobust_cora, monkeypatch):
    monkeypatch.setitem(sys.modules, "gensim.models", mock.Mock())  # imported for DeepWalk alone
    defense = pytest.importorskip("deeprobust.graph.defense")
    dataset, data = deeprobust_cora[0], datasets.prognn("cora")
    adjacency, sizes = Adjacency(Graph(data.edge_index, data.num_nodes)), (1433, 16, 7)
    theirs = defense.GCNJaccard(*sizes, device="cpu")
    theirs.threshold = 0.03
    expected = edges_of(theirs.drop_dissimilar_edges(dataset.features, dataset.adj), transposed=True)[0]
    assert torch.equal(data.edge_index[:, baselines.jaccard(adjacency, data.x) >= 0.03], expected)
    vectors = baselines.leading_vectors(data.edge_index, data.num_nodes, 15)
    expected = np.asarray(defense.GCNSVD(*sizes, device="cpu").truncatedSVD(dataset.adj, k=15))
    assert_close(adjacency.aggregate(vectors) @ vectors.t(), torch.tensor(expected), torch.float16)


@pytest.mark.parametrize(
    ("source", "rows"),
    [
        ("planetoid/Cora", 2708),
        ("tu/MUTAG", 188),
        ("ogb/ogbg_molesol", 1128),
        ("deeprobust/polblogs.npz", 1490),
        ("graphs/squirrel_filtered/squirrel_filtered.npz", 2223),
    ],
)
def test_command_line_on_public_layouts(data_root, tmp_path, capsys, source, rows):
    if source.startswith("ogb"):
        pytest.importorskip("ogb")
    kind, name = source.split("/", 1)
    path = str(data_root / source) if source.endswith(".npz") else f"{datasets.scratch_copy(kind, name)}/{name}"
    assert main(["train", path, "--out", str(tmp_path), "--epochs", "2"]) == 0
    capsys.readouterr()
    assert main(["predict", str(tmp_path), path]) == 0
    assert len(capsys.readouterr().out.splitlines()) == rows + 1

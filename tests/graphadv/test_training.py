import copy

import numpy as np
import pytest
import scipy.sparse as sp
import torch
import torch_geometric.nn as pyg
from torch_geometric.data import Data, HeteroData
from torch_geometric.utils import coalesce

import graphadv
from graphadv.data.synthetic import planted_graph
from tests.helpers import HARD_GRAPHS, assert_close, changed, run_python, train

DATA = planted_graph(200, features=7, classes=3, signal=0.6)
DATA.edge_index = coalesce(DATA.edge_index)
MASKS = {"train_mask": None, "val_mask": None, "test_mask": None}


def curve(result):
    return torch.tensor([[record["loss"], record["valid_loss"]] for record in result.history], dtype=torch.float64)


def accuracy(result, data, *graph):
    right = result.model(data.x, *(graph or (data.edge_index,))).argmax(1) == data.y
    return right[data.test_mask].double().mean().item()


@pytest.mark.parametrize("model", ["auto", "gated", "gcn", "sage", "gin", "gat"])
def test_learns_and_reports_its_model(model):
    result = train(DATA, model=model, epochs=40)
    assert result.metrics["test"] == pytest.approx(accuracy(result, DATA))
    assert result.metrics["test"] > 0.7
    assert [record["epoch"] for record in result.history] == list(range(40))
    assert result.metrics["valid"] == max(record["valid"] for record in result.history[20:])
    assert not result.model.training
    other = planted_graph(50, features=7, seed=1)
    assert result.model(other.x, other.edge_index, torch.rand(other.num_edges)).shape == (50, 3)


@pytest.mark.parametrize(
    "settings",
    [
        {"model": "gcn", "steps": 2, "batch_norm": True},
        {"layers": 1},
        {"model": "gated"},
        dict(graphadv.PAPER, loss="l2"),
    ],
    ids=str,
)
def test_fast_and_reference_paths_follow_one_curve(fused, settings):
    data = changed(planted_graph(60, features=7, classes=3), x=lambda x: x.double())
    slow = fused.backend == "triton" and fused.device == "cpu" and "steps" not in settings
    settings = settings | {"epochs": 3 if slow else 20, "warmup": 0, "hidden": 7, "device": fused.device}
    fast, reference = (curve(train(data, backend=b, **settings)) for b in (fused.backend, "reference"))
    assert_close(fast, reference)


def test_a_seed_fixes_the_run_and_the_callers_things_are_untouched():
    data, state, threads = copy.deepcopy(DATA), torch.get_rng_state(), torch.get_num_threads()
    first = train(data)
    assert torch.equal(torch.get_rng_state(), state)
    assert torch.get_num_threads() == threads
    assert all(torch.equal(value, DATA[name]) for name, value in data)
    torch.manual_seed(5)
    with torch.no_grad():
        assert train(data).history == first.history
    assert train(data, seed=1).history != first.history


def test_warmup_and_lam_zero_are_plain_training():
    plain, warm = train(DATA, lam=0).history, train(DATA, warmup=3).history
    assert plain[:3] == warm[:3]
    assert warm[3]["loss"] > plain[3]["loss"]


def unlabelled(value):
    return changed(DATA, y=lambda y: torch.where(DATA.test_mask, value, y))


def columns(mask):
    return torch.stack([mask, torch.zeros_like(mask)], 1)


SAME_DATA = {
    "labels n × 1": (changed(DATA, y=lambda y: y[:, None]), {}),
    "one-hot labels": (changed(DATA, y=torch.nn.functional.one_hot), {}),
    "NaN labels": (unlabelled(torch.nan), {}),
    "-1 labels": (unlabelled(-1), {}),
    "mask columns": (changed(DATA, **dict.fromkeys(MASKS, columns)), {}),
    "second fold": (changed(DATA, **dict.fromkeys(MASKS, lambda m: columns(m).flip(1))), {"fold": 1}),
    "byte masks": (changed(DATA, **dict.fromkeys(MASKS, torch.Tensor.byte)), {}),
    "ids": (
        changed(DATA, **MASKS),
        {"split": {"train": DATA.train_mask.nonzero()[:, 0].tolist(), "valid": np.flatnonzero(DATA.val_mask)}},
    ),
    "sparse features": (changed(DATA, x=torch.Tensor.to_sparse_coo), {}),
    "strided features": (changed(DATA, x=lambda x: x.t().contiguous().t()), {}),
    "shuffled int32 edges": (changed(DATA, edge_index=lambda e: e.flip(1).int()), {}),
    "weights of 1": (changed(DATA, edge_weight=torch.ones(DATA.num_edges)), {}),
    "one direction": (changed(DATA, edge_index=lambda e: e[:, e[0] < e[1]]), {"undirected": True}),
    "both directions": (DATA, {"undirected": True}),
    "SciPy": (
        changed(
            DATA, edge_index=None, adj=sp.coo_array((np.ones(DATA.num_edges), DATA.edge_index.numpy()), (200, 200))
        ),
        {},
    ),
    "adj_t": (
        changed(
            DATA,
            edge_index=None,
            adj_t=torch.sparse_coo_tensor(DATA.edge_index, torch.ones(DATA.num_edges), check_invariants=True),
        ),
        {},
    ),
}


@pytest.mark.parametrize("name", SAME_DATA)
def test_other_spellings_of_the_data_give_the_same_run(name):
    data, settings = SAME_DATA[name]
    assert_close(curve(train(data, **settings)), curve(train(DATA)), torch.float32)


def test_mostly_zero_features_give_one_run_in_any_layout():
    data = changed(DATA, x=(torch.rand(200, 60) < 0.05).float())
    result = train(data)
    assert train(changed(data, x=torch.Tensor.to_sparse_coo)).history == result.history
    assert_close(
        result.model(data.x.to_sparse_coo(), data.edge_index), result.model(data.x, data.edge_index), torch.float32
    )


def test_undirected_stays_with_the_model():
    half = DATA.edge_index[:, DATA.edge_index[0] < DATA.edge_index[1]]
    model = train(changed(DATA, edge_index=half), undirected=True).model
    weight = torch.rand(half.shape[1])
    both = model(DATA.x, torch.cat([half, half.flip(0)], 1), weight.repeat(2))
    assert_close(model(DATA.x, half, weight), both, torch.float32)


def test_weights_count_wherever_pyg_keeps_them():
    weight = torch.rand(DATA.num_edges)
    weighted = train(changed(DATA, edge_weight=weight)).history
    assert weighted == train(changed(DATA, edge_attr=weight[:, None])).history
    assert weighted != train(DATA).history


def test_no_features():
    data = changed(planted_graph(200, degree=12, classes=2, homophily=0.9), x=None)
    result = train(data, epochs=60)
    assert accuracy(result, data) == pytest.approx(result.metrics["test"])
    assert result.metrics["test"] > 0.9


@pytest.mark.parametrize("name", [name for name in HARD_GRAPHS if name != "no nodes"])
@pytest.mark.filterwarnings("ignore:the data has no validation")
def test_hard_graphs_train(target, name):
    edge_index, nodes, weight = HARD_GRAPHS[name]
    data = Data(
        x=torch.randn(nodes, 7),
        edge_index=edge_index,
        y=torch.arange(nodes) % 3 + 0.5 * (nodes == 1),
        edge_weight=weight and torch.tensor(weight),
    )
    result = train(
        data,
        split={"train": torch.arange(nodes)},
        model="gcn",
        hidden=7,
        epochs=1,
        backend=target.backend,
        device=target.device,
    )
    assert all(parameter.isfinite().all() for parameter in result.model.parameters())


def test_without_a_split_one_is_drawn_and_announced():
    with pytest.warns(UserWarning, match="no split.*seed=0"):
        assert set(train(changed(DATA, **MASKS)).metrics) == {"train", "valid", "test"}


def test_test_labels_never_shape_the_model():
    assert train(changed(DATA, y=lambda y: torch.where(DATA.test_mask, 0, y))).history == train(DATA).history


@pytest.mark.parametrize("batch_size", [None, 8])
def test_inductive_training_sees_nothing_of_the_test_nodes(batch_size):
    hidden = DATA.test_mask
    other = changed(
        DATA, x=lambda x: torch.where(hidden[:, None], 9.0, x), edge_index=lambda e: e[:, ~hidden[e].any(0)]
    )
    result = train(DATA, inductive=True, batch_size=batch_size)
    assert result.history == train(other, inductive=True, batch_size=batch_size).history
    assert result.metrics["test"] == pytest.approx(accuracy(result, DATA))


def test_renumbering_a_large_graph_changes_nothing(monkeypatch):
    settings = {"dropout": 0.0, "lam": 0, "inductive": True}
    expected = train(DATA, **settings)
    monkeypatch.setattr("graphadv.loaders.full._REORDER_FROM", 1)
    found = train(DATA, **settings)
    assert_close(curve(found), curve(expected), torch.float32)
    assert found.metrics == expected.metrics


def test_multi_label_and_regression_on_nodes():
    score = DATA.x[:, :2] + torch.nn.functional.one_hot(DATA.y)[:, :2]
    labels = (score > 0.3).float().masked_fill(torch.rand(200, 2) < 0.2, torch.nan)
    result = train(changed(DATA, y=labels), epochs=60)
    assert (result.metric, result.metrics["test"] > 0.75) == ("rocauc", True)
    prices = 1e5 * score[:, 0] + 5e5 + 0.5
    result = train(changed(DATA, y=prices), epochs=80)
    error = (result.model(DATA.x, DATA.edge_index)[:, 0] - prices)[DATA.test_mask].square().mean().sqrt()
    assert result.metrics["test"] == pytest.approx(error.item(), rel=1e-4)
    assert error < 0.8 * prices.std()


def test_contrastive_training_uses_labels_for_its_probe_alone():
    with_labels = train(DATA, loss="contrastive", epochs=15)
    without = train(changed(DATA, y=None), loss="contrastive", epochs=15)
    assert with_labels.history == without.history
    assert without.model(DATA.x, DATA.edge_index).shape == (200, without.settings["hidden"])
    assert with_labels.metrics["test"] == pytest.approx(accuracy(with_labels, DATA))
    assert with_labels.metrics["test"] > 0.7


@pytest.mark.parametrize(
    "optimizer", ["sgd", torch.optim.RMSprop, "LBFGS", lambda p, lr, weight_decay: torch.optim.Adagrad(p, 0.1)]
)
def test_any_optimizer(optimizer):
    history = train(DATA, optimizer=optimizer, model="gcn", dropout=0.0, warmup=0, lam=0.1).history
    assert history[-1]["loss"] < history[0]["loss"]


@pytest.mark.parametrize("model", ["auto", "gcn", pyg.GCN(7, 7, 2, 3)], ids=lambda m: str(m)[:4])
def test_bf16_trains_like_fp32(model):
    half, full = (curve(train(DATA, model=copy.deepcopy(model), precision=p, lam=0.1)) for p in ("bf16", "full"))
    assert not torch.equal(half, full)
    assert (half - full).abs().max() < 0.05


def poke(value):
    return lambda tensor: tensor.clone().index_put_((torch.tensor(1),) * tensor.dim(), tensor.new_tensor(value))


@pytest.mark.parametrize(
    ("data", "settings", "message"),
    [
        (changed(DATA, x=poke(torch.nan)), {}, r"x must be finite, but has nan at \[1, 1\]"),
        (
            changed(DATA, edge_weight=poke(-2)(torch.ones(DATA.num_edges))),
            {},
            "edge_weight must be finite and at least 0",
        ),
        (changed(DATA, edge_weight=torch.ones(3)), {}, "edge_weight has shape"),
        (changed(DATA, edge_index=poke(200)), {}, r"edge_index\[1, 1\] is 200"),
        (changed(DATA, edge_index=poke(-1)), {"inductive": True}, r"edge_index\[1, 1\] is -1"),
        (changed(DATA, edge_index=None), {}, "edge_index is missing"),
        (changed(DATA, y=None), {}, "y must be a tensor"),
        (changed(DATA, y=lambda y: y[1:]), {}, "y must have 200 rows"),
        (changed(DATA, y=poke(10**9)), {}, "y has class 1000000000"),
        (changed(DATA, val_mask=DATA.train_mask), {}, "train_mask and val_mask overlap"),
        (changed(DATA, train_mask=torch.zeros_like), {}, "train_mask.*no labelled row"),
        (changed(DATA, test_mask=lambda m: m[1:]), {}, "test_mask must have 200 rows"),
        (DATA, {"split": {"train": [200]}}, r"split\['train'\] has id 200"),
        (DATA, {"split": {"training": [1]}}, "split must be a dict"),
        (HeteroData(), {}, "heterogeneous"),
        ("cora", {}, "data must be a PyG Data"),
        (DATA, {"epoch": 3}, "unknown setting 'epoch'; did you mean 'epochs'"),
        (DATA, {"eps": -0.1}, "eps must be"),
        (DATA, {"eps": torch.ones(3)}, "eps must have one value for each"),
        (DATA, {"lam": float("nan")}, "lam must be"),
        (DATA, {"steps": 1.5}, "steps must be"),
        (DATA, {"dropout": 1}, "dropout must be"),
        (DATA, {"model": "resnet"}, "model must be"),
        (DATA, {"warmup": 99}, "warmup=99 leaves no adversarial epoch"),
        (DATA, {"metric": "rocauc"}, "metric='rocauc' does not suit"),
        (DATA, {"optimizer": "adamm"}, "optimizer 'adamm'"),
        (DATA, {"device": "abacus"}, "device 'abacus'"),
    ],
)
def test_bad_input_is_named_before_training(data, settings, message):
    with pytest.raises(ValueError, match=message):
        train(data, callback=pytest.fail, **settings)


def test_a_loss_that_turns_nan_stops_the_run():
    with pytest.raises(FloatingPointError, match=r"epoch \d.*lower lr=1e\+30"):
        train(DATA, lr=1e30, optimizer="sgd")


def test_progress_bar(capsys):
    graphadv.train_fast(DATA, epochs=4)
    assert "4/4" in capsys.readouterr().err


def test_trains_without_optional_packages():
    printed = run_python(
        """
        import sys
        sys.modules.update(dict.fromkeys(["triton", "torch_sparse", "torch_scatter", "pyg_lib", "ogb"]))
        import graphadv
        from graphadv.data.synthetic import planted_graph
        data = planted_graph(200, features=7, classes=3, signal=0.6)
        print(graphadv.train_fast(data, epochs=30, batch_size=16, device="cpu").metrics["test"])
        """
    )
    assert float(printed) > 0.7

"""Labels, parts, edge data and the user's model are read as they are meant, or refused with the cause."""

import pytest
import torch
import torch.nn.functional as F
import torch_geometric.nn as pyg
from torch import nn
from torch.utils.data import BatchSampler, SubsetRandomSampler, WeightedRandomSampler
from torch_geometric.loader import DataLoader

import graphadv
from graphadv.data.reading import read
from graphadv.data.synthetic import planted_graph
from graphadv.settings import Settings
from tests.graphadv.test_graph_tasks import GRAPHS, SPLIT, fit
from tests.helpers import assert_close, changed, train

DATA = planted_graph(200, features=7, classes=3, signal=0.6).coalesce()
NO_MASKS = dict.fromkeys(["train_mask", "val_mask", "test_mask"])
KIN = DATA.y[DATA.edge_index[0]] == DATA.y[DATA.edge_index[1]]
COUNTS = torch.where(KIN, 5, 1)
pytestmark = pytest.mark.filterwarnings("ignore:the data has no split")


def labels_of(y, masks=True, **settings):
    return read(changed(DATA, y=y, **({} if masks else NO_MASKS)), None, Settings(**settings))


@pytest.mark.parametrize("dtype", [torch.long, torch.float])
@pytest.mark.parametrize("masks", [True, False])
@pytest.mark.parametrize("classes", [[-1, 1], [-2, -1, 0, 1, 2], [-2, -1, 1, 2], [0, 1, 2]], ids=str)
def test_signed_classes(classes, masks, dtype):
    ids = torch.arange(200) % len(classes)
    found = labels_of(torch.tensor(classes, dtype=dtype)[ids], masks)
    assert (found.task.name, found.classes, found.y.tolist()) == ("multiclass", classes, ids.tolist())


@pytest.mark.parametrize("dtype", [torch.long, torch.float])
@pytest.mark.parametrize("masks", [True, False])
@pytest.mark.parametrize("marker", [-1, -9, -100, -999, 99, 255, 999, -(2**63)])
@pytest.mark.filterwarnings("ignore:.*have no label")
def test_markers_for_unknown(marker, masks, dtype):
    unknown = torch.arange(200) % 4 == 0
    found = labels_of(DATA.y.masked_fill(unknown, marker).to(dtype), masks)
    assert (found.classes, found.y.tolist()) == ([0, 1, 2], DATA.y.masked_fill(unknown, -1).tolist())


def test_other_codings():
    hidden = DATA.test_mask[:, None]
    with pytest.warns(UserWarning, match=f"{int(hidden.sum())} of the {int(hidden.sum())} test rows have no label"):
        for nothing in (0, -1, torch.nan):
            found = labels_of(F.one_hot(DATA.y).float().masked_fill(hidden, nothing))
            assert torch.equal(found.y, DATA.y.masked_fill(DATA.test_mask, -1))
        prices = DATA.x[:, :1].double()
        assert_close(labels_of(prices.masked_fill(hidden, -999)).y.nan_to_num(), prices * ~hidden)
    flags = DATA.x[:, :3] > 0
    assert torch.equal(labels_of(2 * flags.long() - 1).y, flags.double())
    assert labels_of(F.one_hot(DATA.y)[:, :2]).task.name == "binary"  # training rows with neither label
    assert labels_of(torch.arange(200) - 50).task.name == "regression"
    assert labels_of(DATA.y.masked_fill(DATA.y == 2, 0).masked_fill(DATA.test_mask & KIN[:200], -1)).classes == [0, 1]


@pytest.mark.parametrize(
    ("y", "message"),
    [
        (DATA.y - 1, r"\[-1\] could be classes or mean unlabelled"),
        (-(DATA.y == 0).long(), "single class 0"),
        (DATA.y * ~DATA.train_mask, "train_mask.* single class 0"),
        (torch.ones(200, 2), "single class in every column"),
    ],
)
def test_doubtful_labels_are_refused(y, message):
    with pytest.raises(ValueError, match=message):
        train(changed(DATA, y=y), callback=pytest.fail)


def test_a_result_names_its_classes(tmp_path):
    data = changed(planted_graph(200, features=7, classes=2, signal=0.6), y=lambda y: 2 * y - 1)
    train(data, epochs=30).save(tmp_path / "model")
    result = graphadv.load(tmp_path / "model")
    predicted = torch.tensor(result.classes)[result.model(data.x, data.edge_index).argmax(1)]
    assert 0.8 < (predicted == data.y)[data.test_mask].double().mean() == result.metrics["test"]
    assert graphadv.evaluate(result.model, data, []).score() == result.metrics["test"]


@pytest.mark.parametrize("spell", [torch.Tensor.byte, torch.Tensor.float, lambda m: m.long().tolist()])
def test_a_mask_of_any_type_is_a_mask(spell):
    found = read(DATA, {"train": spell(DATA.val_mask)}, Settings())
    assert torch.equal(found.split["train"], DATA.val_mask.nonzero()[:, 0])
    with pytest.raises(ValueError, match="must have 200 rows"):
        read(DATA, {"train": spell(DATA.val_mask[1:])}, Settings())


@pytest.mark.parametrize(
    "options",
    [
        lambda ids: {"sampler": SubsetRandomSampler(ids), "batch_size": 7, "drop_last": True},
        lambda ids: {"sampler": WeightedRandomSampler(torch.zeros(150).index_fill(0, ids, 1), 5)},
        lambda ids: {"batch_sampler": BatchSampler(ids.tolist(), 4, False)},
        lambda ids: {"batch_sampler": [part.tolist() for part in ids.split(4)]},
    ],
)
def test_a_loader_gives_the_graphs_of_its_sampler(options):
    loaders = {part: DataLoader(GRAPHS, **options(ids)) for part, ids in SPLIT.items()}
    assert fit(loaders, split=None, epochs=1).history == fit(GRAPHS, epochs=1).history


def test_loaders_that_overlap_are_refused():
    with pytest.raises(ValueError, match="train and test overlap"):
        fit({"train": DataLoader(GRAPHS, shuffle=True), "test": DataLoader(GRAPHS, sampler=[3])}, split=None)


@pytest.mark.parametrize(
    "given", [{"weight": COUNTS}, {"Weights": COUNTS.float()}, {"edge_attr": COUNTS[:, None]}], ids=list
)
@pytest.mark.filterwarnings("error::UserWarning")
def test_weights_under_other_names(given):
    result, expected = train(changed(DATA, **given)), train(changed(DATA, edge_weight=COUNTS.float()))
    assert result.history == expected.history
    outputs = result.model(DATA.x, DATA.edge_index, edge_attr=COUNTS), expected.model(DATA.x, DATA.edge_index, COUNTS)
    assert torch.equal(*outputs)


@pytest.mark.parametrize(
    "given", [{"distance": COUNTS}, {"edge_attr": KIN.long()}, {"edge_attr": torch.rand(len(KIN), 2)}]
)
def test_edge_data_that_is_not_used_is_named(given):
    with pytest.warns(UserWarning, match=f"{next(iter(given))} .*not used"):
        assert train(changed(DATA, **given)).history == train(DATA).history


def test_one_column_of_edge_attr_goes_to_a_model_that_reads_it_and_else_is_weights():
    data = changed(DATA, edge_attr=-COUNTS.float()[:, None])
    module = pyg.GAT(7, 7, 2, 3, edge_dim=1)
    result = train(data, model=module)
    loss = F.cross_entropy(
        module(data.x, data.edge_index, edge_attr=data.edge_attr)[data.val_mask], data.y[data.val_mask]
    )
    assert loss.item() == pytest.approx(result.history[result.best_epoch]["valid_loss"], rel=1e-5)

    def run(**given):
        torch.manual_seed(0)
        return train(changed(DATA, **given), model=pyg.GCN(7, 7, 2, 3)).history

    assert run(edge_attr=COUNTS.float()[:, None]) == run(edge_weight=COUNTS)


def test_a_model_that_takes_edge_attr_for_weights_is_perturbed_through_it():
    class Weighted(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv = pyg.GCNConv(7, 3)

        def forward(self, data):
            return self.conv(data.x, data.edge_index, data.edge_attr.flatten())

    def run(eps):
        torch.manual_seed(0)
        return train(data, model=Weighted(), warmup=0, eps=eps, epochs=30)

    data = changed(DATA, edge_attr=COUNTS.float()[:, None])
    result = run(0.5)
    assert result.history[0] != run(0.0).history[0]
    report = graphadv.evaluate(result.model, data, ["prbcd"], [0.2], attack_options={"epochs": 8, "block_size": 3000})
    assert report.score("prbcd") < report.score() - 0.05


class Ends(nn.Module):
    def __init__(self, width, last):
        super().__init__()
        self.conv, self.last = pyg.GCNConv(7, width), last

    def forward(self, x, edge_index):
        return self.last(self.conv(x, edge_index))


class NeedsMore(Ends):
    def forward(self, x, edge_index, positions):
        return super().forward(x + positions, edge_index)


@pytest.mark.parametrize(
    ("module", "message"),
    [
        (Ends(1, lambda out: out.sigmoid().squeeze(1)), "returns probabilities"),
        (Ends(2, lambda out: out.log_softmax(1).exp()), "returns probabilities"),
        (Ends(5, nn.Identity()), r"must return 200 × 2 .* not \(200, 5\)"),
        (Ends(2, lambda out: out.mean(0, keepdim=True)), r"must return 200 × 2 .* not \(1, 2\)"),
        (Ends(2, lambda out: (out, out)), "one tensor of logits, not tuple"),
        (NeedsMore(2, nn.Identity()), r"cannot be called.*positions.*may take \(x, edge_index\)"),
        (nn.Linear(7, 2), "cannot be called.*may take"),
    ],
)
def test_a_model_that_does_not_fit_is_named(module, message):
    data = changed(DATA, y=DATA.y % 2)
    with pytest.raises(ValueError, match=message):
        train(data, model=module, callback=pytest.fail)
    if "5" not in message:  # the data to be scored may lack some classes
        with pytest.raises(ValueError, match=message):
            graphadv.evaluate(module, data, [])


def test_logits_that_happen_to_lie_between_0_and_1_are_logits():
    assert len(train(DATA, model=Ends(3, lambda out: 0.01 * out + 0.5)).history) == 6


@pytest.mark.parametrize("model", ["auto", pyg.GCN(7, 7, 2, 3)], ids=lambda model: str(model)[:4])
def test_the_trained_model_checks_its_input(model):
    model = train(DATA, model=model).model
    with pytest.raises(ValueError, match="edge_weight must be finite and at least 0"):
        model(DATA.x, DATA.edge_index, COUNTS - 2)
    with pytest.raises(ValueError, match="x must be finite"):
        model(DATA.x.log(), DATA.edge_index)
    assert torch.equal(model(DATA.x.numpy(), DATA.edge_index.numpy()), model(DATA.x, DATA.edge_index))

import copy
import gc

import pytest
import torch
import torch.nn.functional as F
import torch_geometric.nn as pyg
from torch.utils._python_dispatch import TorchDispatchMode
from torch_geometric.data import Batch
from torch_geometric.utils import coalesce

import graphadv
from graphadv.adversary.inner import maximise, perturbed
from graphadv.data.synthetic import planted_graph
from graphadv.registry import MODELS, part
from graphadv.settings import AdversarySettings
from graphadv_kernels.runtime.noise import noise_key, pair_bits, signed_unit
from tests.helpers import Halved, assert_all_close, assert_close, random_edges, train

DATA = planted_graph(40, features=7, classes=3)
X, EDGES = DATA.x.double(), coalesce(DATA.edge_index)


def network(model="gcn", backend="auto", **config):
    torch.manual_seed(0)
    kind = part(MODELS[model])
    return kind(kind.config_type(model, 7, 3, 7, 2, **({"dropout": 0.0} | config)), backend).double()


def distance_from(clean, **settings):
    adversary = graphadv.Adversary(network(), **settings)
    objective, graph, _ = adversary._prepare((X, EDGES), {})
    return objective.distance(clean, graph.view())


def worst_case(model, x, edges, weight=None, batch=None, **settings):
    """The perturbed view, and the consistency loss on it."""
    adversary = graphadv.Adversary(model, **settings)
    objective, graph, _ = adversary._prepare((x, edges, weight), {"batch": batch})
    parts, distance = objective.attack(graph, None)
    view = perturbed(graph.view(), parts)
    return view, distance(model.run(view)).item()


def matrix(view):
    """Targets by sources, whatever holds the weights."""
    x = view.graph.x
    return view.adjacency.aggregate(torch.eye(len(x), dtype=torch.float64, device=x.device)).cpu()


def dense_of(edges, weight=None, nodes=40):
    weight = torch.ones(edges.shape[1]).double() if weight is None else weight
    return torch.zeros(nodes, nodes).double().index_put_((edges[1], edges[0]), weight, accumulate=True)


def dense_gcn(model, x, adjacency):
    adjacency = adjacency + torch.eye(len(x))
    scale = adjacency.sum(1).rsqrt()
    adjacency, (first, second) = scale[:, None] * adjacency * scale, model.layers
    return F.linear(adjacency @ F.linear(adjacency @ x, first.weight, first.bias).relu(), second.weight, second.bias)


@pytest.mark.parametrize("symmetric", [True, False])
@pytest.mark.parametrize("literal", [True, False])
def test_every_pair_equals_a_dense_transcription_of_algorithm_1(target, symmetric, literal):
    edges = EDGES if symmetric else coalesce(random_edges(40, 150))
    model, clean, key = network(), dense_of(edges), noise_key(0, 1)
    eps = torch.where(clean > 0, 0.4, clean.new_tensor(0.05)).fill_diagonal_(0)
    low, high = (clean - eps).clamp(min=0), (clean + eps).clamp(max=torch.inf if literal else 1)
    row, col = torch.meshgrid(torch.arange(40), torch.arange(40), indexing="ij")
    pairs = (row.maximum(col), row.minimum(col)) if symmetric else (row, col)
    weight = (clean + 0.1 * eps * signed_unit(pair_bits(key, *pairs).double())).clamp(low, high)
    log_target = (dense_gcn(model, X, clean) / (1 if literal else 0.5)).log_softmax(1)
    log_target = log_target if literal else log_target.detach()

    def loss(weight):
        out = dense_gcn(model, X, weight).log_softmax(1)
        return F.kl_div(out, log_target, reduction="batchmean", log_target=True)

    for _ in range(4):
        (grad,) = torch.autograd.grad(loss(weight.requires_grad_()), weight, retain_graph=True)
        weight = (weight.detach() + 0.375 * eps * (grad + grad.t() if symmetric else grad).sign()).clamp(low, high)
    expected = loss(weight)

    ours = network(backend=target.backend).to(target.device)
    settings = {"temperature": 1.0, "detach": False, "cap": False} if literal else {}
    settings |= {"candidates": "all", "eps": 0.4, "candidate_eps": 0.05, "steps": 4}
    inputs = X.to(target.device), edges.to(target.device)
    assert_close(matrix(worst_case(ours, *inputs, **settings)[0]), weight)
    actual = graphadv.Adversary(ours, **settings)(*inputs)
    assert_all_close(
        [actual, *torch.autograd.grad(actual, list(ours.parameters()))],
        [expected, *torch.autograd.grad(expected, list(model.parameters()))],
    )


def test_every_pair_shrinks_its_eps_and_refuses_what_cannot_fit():
    absent = (matrix(worst_case(network(), X, EDGES, candidates="all", eps=0.5)[0]) * (dense_of(EDGES) == 0)).sum()
    assert 0 < absent <= 0.5 * EDGES.shape[1]
    huge = planted_graph(1_000_000, degree=0.01, features=1)
    with pytest.raises(ValueError, match=r"931\.32 GiB.*candidates=1\.0"):
        graphadv.train_fast(huge, candidates="all", progress=False)
    with pytest.raises(ValueError, match="rescales each edge"):
        graphadv.train_fast(DATA, model="gat", candidates="all", progress=False)


@pytest.mark.parametrize(
    "settings", [{}, {"steps": 5}, {"attack": "noise"}, {"candidates": "all"}, {"attack": "gumbel"}]
)
def test_perturbations_are_symmetric_bounded_and_within_each_graph(settings):
    batch = Batch.from_data_list([planted_graph(n, features=7, classes=3, seed=n) for n in (9, 14, 17)])
    edges = coalesce(batch.edge_index)
    found = matrix(worst_case(network(), batch.x.double(), edges, batch=batch.batch, **settings | {"eps": 0.3})[0])
    change = found - dense_of(edges)
    assert torch.equal(found, found.t())
    assert 0 <= found.min() <= found.max() <= 1
    assert change.abs().max() == pytest.approx(1 if settings.get("attack") == "gumbel" else 0.3)
    assert not change[batch.batch[:, None] != batch.batch].any()
    assert not change.diagonal().any()


def test_weighted_edges_may_pass_1_and_never_go_below_0(target):
    weight = torch.where(torch.arange(EDGES.shape[1]) % 2 == 0, 0.05, 1.0).double()
    model, inputs = (
        network(backend=target.backend).to(target.device),
        (t.to(target.device) for t in (X, EDGES, weight)),
    )
    view, loss = worst_case(model, *inputs, eps=0.1, candidates=0)
    assert matrix(view).min() == 0
    assert 1 < matrix(view).max() <= 1.1
    assert (matrix(view) - dense_of(EDGES, weight)).abs().max() <= 0.1 + 1e-12
    assert 0 < loss < 10


@pytest.mark.parametrize("model", ["gcn", "sage", "gat", "gpr"])
def test_edges_driven_to_zero_give_no_nan(target, model):
    model = network(model, target.backend).to(target.device)
    loss = graphadv.Adversary(model, eps=1.0, steps=3, candidates=0)(X.to(target.device), EDGES.to(target.device))
    assert all(t.isfinite().all() for t in (loss, *torch.autograd.grad(loss, list(model.parameters()))))


def test_eps_for_each_edge_is_in_the_callers_order():
    edges = coalesce(random_edges(40, 150))
    edges = edges[:, torch.randperm(edges.shape[1])]
    eps = torch.rand(edges.shape[1]).double() * (torch.arange(edges.shape[1]) % 2)
    found = matrix(worst_case(network(), X, edges, eps=eps, attack="noise", cap=False, candidate_eps=0)[0])
    assert_close((found - dense_of(edges)).abs(), dense_of(edges, eps))


def test_degree_bounds_follow_their_rule():
    found = matrix(
        worst_case(network(), X, EDGES, eps=0.2, bounds="degree", attack="noise", cap=False, candidates=0)[0]
    )
    share = (2 * EDGES[0].bincount().double())[EDGES].amin(0).log1p()
    assert_close((found - dense_of(EDGES)).abs(), dense_of(EDGES, 0.2 * share / share.mean()))


@pytest.mark.parametrize("loss", ["kl", "l2", "contrastive"])
def test_ascent_beats_noise(loss):
    sign, noise = (worst_case(network(), X, EDGES, loss=loss, attack=a, steps=3)[1] for a in ("sign", "noise"))
    assert sign > noise


def test_gumbel_flips_whole_edges_within_its_budget_and_beats_chance():
    settings = {"attack": "gumbel", "budget": 0.1, "steps": 3, "temperature": 1.0}
    view, loss = worst_case(network(), X, EDGES, **settings)
    change = matrix(view) - dense_of(EDGES)
    budget = int(0.1 * EDGES.shape[1])
    assert set(change.flatten().tolist()) <= {-1, 0, 1}
    assert budget - 1 <= change.count_nonzero() <= budget
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("graphadv.adversary.flips._STEP", 0.0)
        assert loss > worst_case(network(), X, EDGES, **settings)[1]


def test_features_and_structure_share_one_gradient():
    model, settings = (network(), {"perturb": "both", "feature_eps": 0.1, "eps": 0.3, "candidates": 0})
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(AdversarySettings, "inner_steps", 0)
        start = worst_case(model, X, EDGES, **settings)[0]
    shift, weight, clean = (start.shift.requires_grad_(), matrix(start).requires_grad_(), dense_of(EDGES))
    loss = F.cross_entropy(dense_gcn(model, X + shift, weight), (2 * dense_gcn(model, X, clean)).softmax(1).detach())
    by_features, by_edges = torch.autograd.grad(loss, (shift, weight))
    found = worst_case(model, X, EDGES, **settings)[0]
    assert_close(found.shift, (shift + 0.1 * by_features.sign()).clamp(-0.1, 0.1))
    assert_close(matrix(found), (weight + 0.3 * (by_edges + by_edges.t()).sign()).clamp(0.7, 1) * clean)


def test_flag_is_as_published():
    model, reference, size = network(), network(), 0.05
    graphadv.Adversary(model, attack="flag", feature_eps=size).backward(
        lambda out: F.cross_entropy(out, DATA.y), X, EDGES
    )
    generator = torch.Generator().manual_seed(noise_key(noise_key(0, 1), 1))
    shift = torch.empty_like(X).uniform_(-1, 1, generator=generator) * size
    for _ in range(3):
        (F.cross_entropy(dense_gcn(reference, X + shift.requires_grad_(), dense_of(EDGES)), DATA.y) / 3).backward()
        shift = shift.detach() + size * shift.grad.sign()
    assert_all_close(*([p.grad for p in m.parameters()] for m in (model, reference)))


def test_losses_match_their_formulas():
    clean, out = torch.randn(2, 30, 4).double()

    def distance(**settings):
        return distance_from(clean, temperature=1.0, **settings)(out)

    bernoulli = [torch.distributions.Bernoulli(logits=t) for t in (clean, out)]
    assert_close(distance(), F.kl_div(out.log_softmax(1), clean.softmax(1), reduction="batchmean"))
    assert_close(distance(task="binary"), torch.distributions.kl_divergence(*bernoulli).mean())
    assert_close(distance(loss="l2"), (out.softmax(1) - clean.softmax(1)).square().sum(1).mean())
    assert_close(distance(task="regression"), F.mse_loss(out, clean))
    similarity = F.normalize(out, dim=1) @ F.normalize(clean, dim=1).t() / 0.5
    assert_close(distance(loss="contrastive"), F.cross_entropy(similarity, torch.arange(30)))


def test_contrastive_memory_is_linear():
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: (saved.append(t.numel()), t)[1], lambda t: t):
        clean = torch.randn(8000, 4, requires_grad=True)
        distance_from(clean, loss="contrastive")(clean + 1)
    assert sum(saved) <= 8000 * 100


def test_your_own_perturbation():
    assert set(matrix(worst_case(network(), X, EDGES, attack=Halved)[0]).flatten().tolist()) == {0, 0.25, 0.75}
    assert train(DATA, attack=Halved).history[-1] != train(DATA, lam=0).history[-1]


def test_the_model_is_left_as_it_was():
    model = pyg.GCN(7, 7, 2, 3, norm="batch_norm", dropout=0.5)
    model.convs[0].bias.requires_grad_(False)
    model.convs[1].eval()
    state, modes = copy.deepcopy(model.state_dict()), [m.training for m in model.modules()]
    loss = graphadv.Adversary(model, steps=3)(DATA.x, EDGES)
    assert all(p.grad is None for p in model.parameters())
    assert all(torch.equal(value, state[name]) for name, value in model.state_dict().items())
    assert modes == [m.training for m in model.modules()]
    loss.backward()
    assert [p.grad is None for p in model.parameters()] == [p is model.convs[0].bias for p in model.parameters()]


def test_a_changed_graph_is_noticed_and_checked():
    adversary, weight = graphadv.Adversary(network()), torch.ones(EDGES.shape[1])
    adversary(X, EDGES, weight)
    weight.numpy()[3] = -1
    with pytest.raises(ValueError, match=r"edge_weight must be finite and at least 0, but has -1.0 at \[3\]"):
        adversary(X, EDGES, weight)


def test_memory_is_flat_over_300_steps(target):
    model, counts = network(backend=target.backend).to(target.device), []
    adversary = graphadv.Adversary(model, steps=300 if target.backend != "triton" or target.device != "cpu" else 12)
    graph, steps = adversary._graph(X.to(target.device), EDGES.to(target.device)), iter(range(300))

    def objective(out):
        if next(steps) in (5, adversary.settings.steps - 1):
            gc.collect()
            counts.append(sum(type(thing) is torch.Tensor for thing in gc.get_objects()))
        return out.square().sum()

    maximise(model, graph.view(), objective, adversary.settings, 0)
    assert counts[0] == counts[1]


@pytest.mark.parametrize("model", ["gcn", "gated", "gat"])
def test_the_triton_inner_loop_never_waits_for_the_device(model):
    pytest.importorskip("triton")
    device = "cuda" if torch.cuda.is_available() else "cpu"

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            waits = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(operation.tags)
            sized = "output_size" in (kwargs or {})
            if operation in (torch.ops.aten.index.Tensor, torch.ops.aten.index_put_.default):
                sized, waits = False, any(index is not None and index.dtype == torch.bool for index in args[1])
            assert sized or not waits, operation
            seen.append(operation)
            return operation(*args, **(kwargs or {}))

    adversary, seen = graphadv.Adversary(network(model, "triton").to(device), steps=2), []
    objective, graph, _ = adversary._prepare((X.to(device), EDGES.to(device)), {})
    with Watch():
        objective.consistency(objective.attack(graph, None), objective.model.encoded(graph.view())).backward()
    assert seen


def test_fp16_autocast_finds_the_same_edges():
    data, found = planted_graph(20_000, features=7, classes=3), []
    model = pyg.GCN(7, 7, 2, 3)
    for half in (False, True):
        with torch.autocast("cpu", torch.float16, half):
            objective, graph, _ = graphadv.Adversary(model, candidates=0, cap=False)._prepare(
                (data.x, data.edge_index), {}
            )
            found.append(objective.attack(graph, None).parts[0].weight > graph.adjacency.weight)
    assert (found[0] != found[1]).float().mean() < 0.02

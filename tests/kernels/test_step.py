import math

import pytest
import torch

from graphadv_kernels import Adjacency, Graph, aggregate, sign_step_
from graphadv_kernels.candidates import with_candidates
from graphadv_kernels.graph.coalesce import coalesce
from graphadv_kernels.step import graph_step_
from tests.helpers import HARD_GRAPHS, assert_all_close, assert_close, sampled


@sampled(
    count=range(0, 201),
    each=(False, True),
    upper=[1.0, math.inf],
    dtype=[torch.float32, torch.float64, torch.bfloat16],
    seed=range(0, 100),
)
def test_step_and_projection(target, count, each, upper, dtype, seed):
    torch.manual_seed(seed)
    clean, value, eps = torch.rand(3, count, device=target.device).to(dtype)
    grad = torch.randint(-1, 2, (count,), device=target.device).to(dtype) * 1e-20
    eps, step = (eps, eps / 2) if each else (0.3, 0.1)
    moved = value.double() + step * grad.double().sign()
    expected = moved.clamp(clean.double() - eps, clean.double() + eps).clamp(0, upper)
    assert sign_step_(value, grad, clean, step, eps, upper=upper, backend=target.backend) is value
    assert_close(value, expected, dtype)


def test_bounds_strides_and_nan(target):
    clean = torch.tensor([0.05, 1.0, 3.0, 3.0, 1.0], device=target.device)
    grad = torch.tensor([-1.0, 1.0, 1.0, -1.0, 1.0], device=target.device)
    value = clean.repeat_interleave(2)[::2]
    value[-1] = torch.nan
    sign_step_(value, grad, clean, 1.0, 0.1, upper=1.0, backend=target.backend)
    assert_close(value[:4], torch.tensor([0.0, 1.0, 3.0, 2.9]), torch.float32)
    assert value[4].isnan()


def test_autograd_notices_a_step_between_forward_and_backward(target):
    value = torch.ones(4, device=target.device, requires_grad=True)
    loss = (value * value).sum()
    sign_step_(value, value.detach().clone(), value.detach().clone(), 0.1, 0.1, backend=target.backend)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize(
    ("change", "message"),
    [({"grad": torch.ones(3)}, "grad has shape"), ({"eps": -1}, "eps must be"), ({"grad": None}, "grad must be")],
)
def test_bad_input_is_named(change, message):
    arguments = {name: torch.ones(2) for name in ("value", "grad", "clean")}
    with pytest.raises(ValueError, match=message):
        sign_step_(**(arguments | {"step_size": 0.1, "eps": 0.1} | change))


def perturbable(name, mirrored, backend, device):
    edge_index, nodes, _ = HARD_GRAPHS[name]
    edge_index = torch.cat([edge_index, edge_index.flip(0)], 1) if mirrored else edge_index
    weight = torch.ones(edge_index.shape[1], dtype=torch.float64, device=device)
    base, _ = coalesce(Graph(edge_index.to(device), nodes, backend), weight)
    return with_candidates(base, 4.0 if name == "hub" else 1.0, key=5)


@pytest.mark.parametrize("name", HARD_GRAPHS)
@pytest.mark.parametrize("mirrored", [False, True])
def test_graph_step_matches_reference(fused, name, mirrored):
    def run(backend, device):
        torch.manual_seed(0)
        base, found = perturbable(name, mirrored, backend, device), []
        weight = torch.empty_like(base.weight)
        grads = [torch.randn(n).double().to(device) for n in (len(weight), base.graph.num_targets)]
        for eps in (0.4, torch.rand(len(weight)).double().to(device)):
            for move in ({"key": 3, "corners": True}, {"key": 3}, {"grads": grads}):
                found += [graph_step_(base, weight, eps, 0.7, 1.0, **move), weight.clone()]
        return found

    assert_all_close(run(*fused), run("reference", "cpu"))


@pytest.mark.parametrize("mirrored", [False, True])
def test_graph_step_follows_the_whole_gradient(target, mirrored):
    """The fused step equals autograd through the degrees, symmetrised, then `sign_step_`."""
    base = perturbable("hub", mirrored, *target)
    weight = torch.empty_like(base.weight)
    degree = graph_step_(base, weight, 0.5, 0.1, 1.0, key=1).requires_grad_()
    x = torch.randn(40, 7, device=target.device).double()
    weight.requires_grad_()
    (grad,) = torch.autograd.grad(aggregate(base.graph, x, weight, "sym", True).sin().sum(), weight)
    grad = grad + grad[base.graph.outgoing.eid] if mirrored else grad
    source, row = base.graph.edge_index()
    eps = 0.5 * (source != row).double()
    expected = sign_step_(weight.detach().clone(), grad, base.weight, eps, eps, upper=1, backend="reference")

    out = Adjacency(base.graph, weight, degree).aggregate(x, "sym", True)
    grads = torch.autograd.grad(out.sin().sum(), (weight, degree))
    new_degree = graph_step_(base, weight, 0.5, 1.0, 1.0, grads)
    assert_close(weight, expected)
    assert_close(new_degree, torch.zeros_like(degree).index_add(0, row, expected))
    if mirrored:
        assert torch.equal(weight, weight[base.graph.outgoing.eid])

"""Every public kernel under torch's transforms and tracers, and on tensors whose memory is not their value."""

import functools
import io

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx

from graphadv_kernels import (
    Adjacency,
    Graph,
    aggregate,
    aggregate_extreme,
    aggregate_messages,
    aggregate_typed,
    attend,
    edge_softmax,
    sign_step_,
)
from graphadv_kernels.cross_entropy import cross_entropy
from graphadv_kernels.dense import dense
from graphadv_kernels.runtime.backends import bodies
from graphadv_kernels.runtime.dispatch import needs_reference
from tests.helpers import assert_all_close, assert_close, random_edges

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
EDGES = random_edges(7, 21, loops=True)

KERNELS = {
    "aggregate": lambda graph, x, w: aggregate(graph, x, w, "sym", True),
    "hops": lambda graph, x, w: Adjacency(graph, w).hops(x, w[:3], "row", True),
    "edge_dot": lambda graph, x, w: Adjacency(graph).edge_dot(x, x) * w,
    "edge_softmax": lambda graph, x, w: edge_softmax(graph, x.flatten()[:21], w),
    "attend": lambda graph, x, w: attend(graph, *[x[:, :6].view(7, 3, 2)] * 3, "dot", edge_weight=w, self_loops=True),
    "extreme": lambda graph, x, w: aggregate_extreme(graph, x, w),
    "messages": lambda graph, x, w: aggregate_messages(graph, x, None, x, "tanh", w),
    "typed": lambda graph, x, w: aggregate_typed(graph, x, EDGES[0].to(x.device) % 3, 3, w, True),
    "dense": lambda graph, x, w: dense(x, w.view(3, 7), w[:3], True, 0, graph.backend),
    "cross_entropy": lambda graph, x, w: cross_entropy(x * w[:7], x.detach() * 0 + 1 / 7, graph.backend),
}


def tangent(function, x, w):
    with torch.no_grad(), forward_ad.dual_level():
        return [forward_ad.unpack_dual(function(forward_ad.make_dual(x, x.cos()), w)).tangent]


def after_the_forward_pass(use):
    def run(function, *inputs):
        leaves = [tensor.clone().requires_grad_() for tensor in inputs]
        out = function(*leaves)
        return use(functools.partial(torch.autograd.grad, out, leaves), out.detach())

    return run


def dual_gradient(grad, out):
    with forward_ad.dual_level():
        return [forward_ad.unpack_dual(g).tangent for g in grad(forward_ad.make_dual(out, out.cos()))]


def l1_penalty(function, *inputs):
    leaves = [tensor.clone().requires_grad_() for tensor in inputs]
    grads = torch.autograd.grad(function(*leaves).abs().sum(), leaves, create_graph=True)
    return torch.autograd.grad(sum(g.square().sum() for g in grads), leaves, materialize_grads=True)


USES = {
    "vmap": lambda f, x, w: [torch.func.vmap(f, (None, 0))(x, torch.stack([w, w + 1]))],
    "jacrev": lambda f, x, w: torch.func.jacrev(f, (0, 1))(x, w),
    "jvp": lambda f, x, w: torch.func.jvp(f, (x, w), (x.cos(), w.sin())),
    "functionalize": lambda f, x, w: [torch.func.functionalize(f)(x, w)],
    "dual": tangent,
    "jit.trace": lambda f, x, w: [torch.jit.trace(lambda x, w: f(x, w), (x, w))(x + 1, w + 1)],
    "make_fx": lambda f, x, w: [make_fx(lambda x, w: f(x, w))(x, w)(x + 1, w + 1)],
    "negated view": lambda f, x, w: [f(torch._neg_view(x), torch._neg_view(-w))],
    "zero input": lambda f, x, w: [f(torch._efficientzerotensor(x.shape, dtype=x.dtype, device=x.device), w)],
    "second derivative of L1": l1_penalty,
    "batched gradient": after_the_forward_pass(lambda g, out: g(torch.stack([out, -out]), is_grads_batched=True)),
    "vmap of backward": after_the_forward_pass(lambda g, out: torch.func.vmap(g)(torch.stack([out, -out]))),
    "dual gradient": after_the_forward_pass(dual_gradient),
    "negated gradient": after_the_forward_pass(lambda g, out: g(torch._neg_view(out))),
}


@pytest.mark.parametrize("kernel", KERNELS)
def test_same_result_as_plain_pytorch(fused, kernel):
    inputs = torch.randn(7, 7).double().to(fused.device), (torch.rand(21).double() + 0.1).to(fused.device)
    graphs = [Graph(EDGES.to(fused.device), 7, backend) for backend in (fused.backend, "reference")]
    for name, use in USES.items():
        try:
            assert_all_close(*(use(functools.partial(KERNELS[kernel], graph), *inputs) for graph in graphs))
        except Exception as error:
            error.add_note(name)
            raise


class Layer(torch.nn.Module):
    def forward(self, x, edge_index):
        graph = Graph(edge_index, x.shape[0])
        weight = edge_softmax(graph, x[:, 0].index_select(0, edge_index[0]))
        return aggregate(graph, aggregate(graph, x, weight, "sym", True), None, "row")


def test_a_trace_holds_only_torch_and_follows_its_edges():
    file, later = io.BytesIO(), (torch.randn(9, 7), random_edges(9, 40, 1, loops=True))
    torch.jit.save(torch.jit.trace(Layer(), (torch.randn(7, 7), EDGES)), file)
    loaded = torch.jit.load(io.BytesIO(file.getvalue()))
    assert "graphadv::" not in str(loaded.graph)
    assert_close(loaded(*later), Layer()(*later), torch.float32)


def test_onnx_export_follows_its_edges():
    pytest.importorskip("onnxruntime"), pytest.importorskip("onnxscript")
    later = torch.randn(7, 7), random_edges(7, 21, 1, loops=True)
    program = torch.onnx.export(Layer().eval(), (torch.randn(7, 7), EDGES), verbose=False)
    assert_close(program(*later)[0], Layer()(*later), torch.float32)


def test_a_batch_of_edge_lists():
    x, edges = torch.randn(7, 7), torch.stack([EDGES, EDGES.flip(0)])
    assert_all_close(torch.func.vmap(Layer(), (None, 0))(x, edges), [Layer()(x, e) for e in edges], torch.float32)


def test_a_graph_built_inside_a_transform_keeps_its_kernels():
    built = []
    torch.func.grad(lambda x: built.append((Graph(EDGES, 7), needs_reference())) or x.sum())(torch.ones(1))
    ((graph, inside),) = built
    assert inside and graph.backend == "cpu"
    assert aggregate(graph, torch.ones(7, 7)).sum() == 7 * 21


def test_tensors_without_values_give_shapes_and_never_reach_a_kernel():
    meta = torch.ones(7, 7, device="meta")
    assert Layer()(meta, EDGES.to("meta")).shape == dense(meta, meta, backend="cpu").shape == (7, 7)
    with FakeTensorMode() as mode:
        fake = mode.from_tensor(EDGES)
        assert Layer()(torch.ones(7, 7), fake).shape == (7, 7)
    for tensor in (meta, fake):
        with pytest.raises(TypeError, match="a kernel cannot read"):
            bodies("step", "cpu").sign_step(torch.ones(1), tensor, None, 0.0, None, 0.0, None, 0.0, 1.0)


def test_step_on_a_negated_view(target):
    value, ones = torch._neg_view(-torch.ones(3, device=target.device)), torch.ones(3, device=target.device)
    assert sign_step_(value, ones, ones, 0.5, 0.25, backend=target.backend).tolist() == [1.25] * 3


def test_an_export_still_checks_its_edges():
    with pytest.raises(ValueError, match="edge_index must be int64 or int32"):
        torch.export.export(Layer(), (torch.randn(7, 7), EDGES.float()))

import pytest
import torch

from graphadv_kernels import Graph, aggregate, sign_step_
from tests.helpers import assert_all_close, random_edges, with_gradients

OPS = torch.ops.graphadv


def test_opcheck(fused):
    edge_index = random_edges(6, 20, loops=True).to(fused.device)
    graph, backend = Graph(edge_index, 6, fused.backend), fused.backend

    def leaf(*shape):
        return (torch.rand(shape, device=fused.device) + 0.1).requires_grad_()

    factors = leaf(20), leaf(6), leaf(6)
    frozen = [tensor.detach() for tensor in (leaf(6, 7), leaf(6, 7), *factors)]
    flat = [leaf(9).detach() for _ in range(3)]
    for operator, arguments in [
        (OPS.aggregate, (leaf(6, 7), *factors, graph.topology, True, backend)),
        (OPS.aggregate, (leaf(6, 7), None, None, None, graph.topology, False, backend)),
        (OPS.aggregate_backward, (*frozen, graph.topology, True, backend, True, True)),
        (OPS.edge_dot, (leaf(6, 7), leaf(6, 7), graph.topology, backend)),
        (OPS.edge_sum, (leaf(20), list(graph.incoming), backend)),
        (OPS.edge_broadcast, (leaf(6), list(graph.incoming), backend)),
        (OPS.sort_edges, (edge_index, 6, 6, backend)),
        (OPS.sign_step_, (*flat, 0.1, None, 0.1, None, 0.0, 1.0, backend)),
    ]:
        assert set(torch.library.opcheck(operator, arguments).values()) == {"SUCCESS"}


@pytest.mark.parametrize("inside", [False, True], ids=["graph given", "graph built inside"])
def test_compiles_without_a_graph_break(target, inside):
    edge_index = random_edges(9, 40).to(target.device)
    graph = Graph(edge_index, 9, target.backend)

    def network(x, weight):
        used = Graph(edge_index, 9, target.backend) if inside else graph
        return aggregate(used, aggregate(used, x, weight, "sym", True).relu(), weight, "row")

    tensors = torch.randn(9, 7).to(target.device), torch.rand(graph.num_edges).to(target.device)
    torch.compiler.reset()
    compiled = torch.compile(network, fullgraph=True, backend="aot_eager")
    assert_all_close(with_gradients(compiled, *tensors), with_gradients(network, *tensors), torch.float32)


def test_step_compiles():
    value, grad = torch.ones(5), torch.tensor([1.0, -1, 0, 1, -1])
    step = torch.compile(sign_step_, fullgraph=True, backend="aot_eager")
    step(value, grad, torch.ones(5), 0.5, 0.25)
    assert value.tolist() == [1.25, 0.75, 1.0, 1.25, 0.75]

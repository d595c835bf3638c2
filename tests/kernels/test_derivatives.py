"""What holds for each operation with a fused first derivative. Higher ones are in `test_dispatch.py`."""

import functools

import pytest
import torch
from torch.profiler import profile

from graphadv_kernels import Graph, TypedEdges, aggregate_extreme, aggregate_messages, attend
from tests.helpers import assert_all_close, random_edges, with_gradients


def typed(graph, x, w):
    return TypedEdges(graph, graph.incoming.col % 2, 2).transform(x, torch.stack([x[:7], -x[1:8]]), w)


OPERATIONS = {
    "attend": lambda graph, x, w: attend(graph, *[x[:, :6].view(-1, 3, 2)] * 3, "dot", edge_weight=w, self_loops=True),
    "extreme": aggregate_extreme,
    "messages": lambda graph, x, w: aggregate_messages(graph, x, None, x, "tanh", w),
    "typed": typed,
}


def case(name, nodes, edges, backend="cpu", device="cpu"):
    graph = Graph(random_edges(nodes, edges, loops=True).to(device), nodes, backend)
    inputs = torch.randn(nodes, 7).double().to(device), torch.rand(edges).double().to(device)
    return functools.partial(OPERATIONS[name], graph), inputs


@pytest.mark.parametrize("name", OPERATIONS)
def test_compiles_without_a_graph_break(fused, name):
    function, inputs = case(name, 9, 40, *fused)
    torch.compiler.reset()
    compiled = torch.compile(function, fullgraph=True, backend="aot_eager")
    assert_all_close(with_gradients(compiled, *inputs), with_gradients(function, *inputs))


def test_opcheck():
    rest, ops = (Graph(random_edges(6, 20, loops=True), 6).topology, "cpu"), torch.ops.graphadv
    x, heads, weight = (torch.rand(shape).double().requires_grad_() for shape in ((6, 7), (6, 3, 2), (20,)))
    for operator, arguments in [
        (ops.attend, (heads, None, heads, None, None, weight, None, *rest, "dot", 0.5, 6)),
        (ops.aggregate_extreme, (x, weight, *rest, 1, True)),
        (ops.aggregate_messages, (x, None, x, None, None, weight, None, *rest, "tanh")),
    ]:
        assert set(torch.library.opcheck(operator, arguments).values()) == {"SUCCESS"}


@pytest.mark.parametrize("name", OPERATIONS)
def test_the_result_may_be_changed_in_place(name):
    function, inputs = case(name, 9, 40)
    expected = with_gradients(lambda *given: function(*given).relu(), *inputs)
    assert_all_close(with_gradients(lambda *given: function(*given).relu_(), *inputs), expected)


@pytest.mark.parametrize("name", OPERATIONS)
def test_many_tasks_give_the_same_bits_on_any_number_of_threads(name):
    (function, inputs), before, found = case(name, 300, 20_000), torch.get_num_threads(), []
    try:
        for threads in (1, 3):
            torch.set_num_threads(threads)
            found.append(with_gradients(function, *inputs))
    finally:
        torch.set_num_threads(before)
    assert all(map(torch.equal, *found))
    assert_all_close(found[0], with_gradients(case(name, 300, 20_000, "reference")[0], *inputs))


@pytest.mark.parametrize("name", ["attend", "extreme", "messages"])
def test_no_tensor_has_a_row_of_features_for_each_edge(name):
    function, inputs = case(name, 50, 5000)
    with profile(profile_memory=True) as profiler:
        with_gradients(function, *inputs)
    assert 5000 * 8 <= max(event.self_cpu_memory_usage for event in profiler.events()) < 5000 * 8 * 6

"""Graphs and comparisons that several test files use."""

import functools
import inspect
import os
import random
import subprocess
import sys
import textwrap
from dataclasses import replace
from pathlib import Path

import torch

import graphadv
from graphadv_kernels import Adjacency, Graph

ROOT = Path(__file__).parents[1]
TOLERANCE = {torch.float64: 1e-10, torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 1.2e-2}


def sampled(**choices):
    """Makes a property test: it runs on 25 seeded draws from the choices for each argument."""

    def decorate(test):
        @functools.wraps(test)
        def run(**fixtures):
            for seed in range(25):
                chooser = random.Random(seed)
                drawn = {name: chooser.choice(options) for name, options in choices.items()}
                torch.manual_seed(seed)
                try:
                    test(**fixtures, **drawn)
                except Exception as error:
                    error.add_note(f"drawn: {drawn}")
                    raise

        fixtures = [p for p in inspect.signature(test).parameters.values() if p.name not in choices]
        run.__signature__ = inspect.Signature(fixtures)
        return run

    return decorate


def random_edges(nodes, edges, seed=0, loops=False):
    generator = torch.Generator().manual_seed(seed)
    edge_index = torch.randint(nodes, (2, edges), generator=generator)
    return edge_index if loops else edge_index[:, edge_index[0] != edge_index[1]]


def _hub():
    spokes = random_edges(40, 700)[0].clamp(min=1)
    star = torch.stack([spokes, torch.zeros_like(spokes)])
    return torch.cat([star[:, :400], random_edges(40, 30), star[:, 400:].flip(0)], dim=1), 40, None


def rectangular_edges(sources, targets, edges):
    """Random edges with repeats and loops. Many also meet in one source and one target, and the last have none."""
    edge_index = torch.stack([torch.randint(sources - 1, (edges,)), torch.randint(targets - 1, (edges,))])
    edge_index[0, : edges // 2], edge_index[1, edges // 2 : -10] = 0, 1
    return edge_index[:, torch.randperm(edges)]


def _edges(*pairs):
    return torch.tensor(pairs, dtype=torch.long).view(-1, 2).t()


# name: (edge_index, nodes, weights or None for random ones)
HARD_GRAPHS = {
    "no edges": (_edges(), 3, None),
    "no nodes": (_edges(), 0, None),
    "one node": (_edges(), 1, None),
    "isolated last node": (_edges((0, 1), (1, 0)), 3, None),
    "hub": _hub(),
    "edge twice": (_edges((0, 1), (1, 0), (0, 1)), 2, [1.0, 1.0, 2.0]),
    "loop of weight 3": (_edges((0, 1), (1, 1), (1, 0)), 2, [1.0, 3.0, 1.0]),
    "directed path": (_edges((2, 3), (0, 1), (1, 2)), 4, None),
    "loop twice": (_edges((0, 0), (1, 0), (0, 0)), 2, [1.0, 0.5, 2.0]),
    "zero degree": (_edges((0, 1), (1, 0), (2, 1), (1, 2)), 3, [0.0, 1.0, 0.0, 1.0]),
}


def assert_close(actual, expected, dtype=torch.float64):
    """Within the rounding of `dtype`, relative to the largest expected value."""
    actual, expected = actual.detach().double().cpu(), expected.detach().double().cpu()
    size = max(float(expected.abs().max()), 1.0) if expected.numel() else 1.0
    torch.testing.assert_close(actual, expected, rtol=0, atol=TOLERANCE[dtype] * size)


def with_gradients(function, *inputs):
    """The output, then the gradients of a fixed function of it."""
    inputs = [tensor.detach().requires_grad_() for tensor in inputs]
    out = function(*inputs)
    upstream = (torch.arange(out.numel()) * 5 % 7 - 3).view(out.shape).to(out) / 4
    return [out, *torch.autograd.grad(out, inputs, upstream, materialize_grads=True)]


def assert_all_close(actual, expected, dtype=torch.float64):
    for one, other in zip(actual, expected, strict=True):
        assert_close(one, other, dtype)


def assert_matches_reference(target, function, edge_index, nodes, tensors, dtype):
    """`function(graph, **tensors)` and all its gradients, against the reference in fp64."""
    tensors = {name: tensor.to(dtype) for name, tensor in tensors.items()}

    def run(backend, device, dtype):
        graph = Graph(edge_index.to(device), nodes, backend)
        inputs = (tensor.to(device, dtype) for tensor in tensors.values())
        return with_gradients(lambda *given: function(graph, **dict(zip(tensors, given, strict=True))), *inputs)

    actual = run(*target, dtype)
    assert {tensor.dtype for tensor in actual} == {dtype}
    assert_all_close(actual, run("reference", "cpu", torch.float64), dtype)


def run_python(code, *arguments, **variables):
    """Run `code` in a fresh interpreter that finds this checkout, and return what it printed."""
    paths = os.pathsep.join([str(ROOT), str(ROOT / "kernels")])
    done = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(code), *map(str, arguments)],
        env={**os.environ, "PYTHONPATH": paths, **variables},
        capture_output=True,
        text=True,
        timeout=400,
    )
    assert done.returncode == 0, done.stderr[-4000:]
    return done.stdout


def train(data, **settings):
    return graphadv.train_fast(data, **({"epochs": 6, "progress": False, "device": "cpu"} | settings))


def changed(data, **fields):
    """A copy of a `Data` with fields replaced, removed (None) or passed through a function."""
    data = data.clone()
    for name, value in fields.items():
        setattr(data, name, value(data[name]) if callable(value) else value)
    return data


class Halved:
    """A perturbation that starts from half of each weight."""

    def __init__(self, graph, settings, key):
        self.weight = graph.adjacency.weight / 2

    def leaves(self):
        return [self.weight]

    def ascend(self, grads):
        self.weight = self.weight.detach() + 0.25 * grads[0].sign()

    def apply(self, view):
        return replace(view, adjacency=Adjacency(view.adjacency.graph, self.weight))

"""Compiles every Triton kernel for real GPUs with no driver, and reports on the machine code.

A stand-in driver names the target, and launches only compile. So the kernels are specialised
exactly as the library's own calls specialise them. Run it without TRITON_INTERPRET.
"""

import argparse
import itertools
import json
import re
import subprocess
import tempfile
from collections.abc import Callable, Iterable
from typing import Any
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

from bench.speed.measure import Row, markdown
from graphadv_kernels import (
    Adjacency,
    Graph,
    aggregate,
    aggregate_extreme,
    aggregate_messages,
    attend,
    edge_softmax,
    sign_step_,
)
from graphadv_kernels.all_pairs import AbsentPairs
from graphadv_kernels.all_pairs.codes import Box
from graphadv_kernels.batch_norm import batch_norm
from graphadv_kernels.candidates import merge_values, with_candidates
from graphadv_kernels.cross_entropy import cross_entropy, sharpened
from graphadv_kernels.dense import dense
from graphadv_kernels.graph.coalesce import CoalescedGraph
from graphadv_kernels.runtime.backends import bodies, sum_dtype
from graphadv_kernels.step import graph_step_

TARGETS = {"sm_80": ("cuda", 80, 32), "sm_90": ("cuda", 90, 32), "gfx942": ("hip", "gfx942", 64)}


def _graph() -> Graph:
    """64 nodes and 1,024 edges, with a row that is split."""
    edge_index = torch.randint(64, (2, 1024))
    edge_index[:, :300] = 0
    return Graph(edge_index[:, edge_index[1].argsort()], 64).to("cpu", "triton")


def _call_aggregate(cases: Iterable[tuple[torch.dtype, int]], shapes: int) -> None:
    from graphadv_kernels.aggregate import gpu

    graph, space = _graph(), gpu.tile_shapes
    for (dtype, width), choice in itertools.product(cases, range(shapes)):
        x, weight = torch.ones(64, width, dtype=dtype, requires_grad=True), torch.ones(1024, requires_grad=True)
        with mock.patch.object(gpu, "tile_shapes", lambda *kind, at=choice: space(*kind)[at:]):
            aggregate(graph, x, weight, "sym", True).sum().backward()


def _call_messages(dtype: torch.dtype, heads: int, width: int, scores: Iterable[str]) -> None:
    """Each operation with all its optional tensors, which needs the most registers."""
    graph = _graph()

    def leaf(*shape: int) -> torch.Tensor:
        return torch.ones(shape, dtype=dtype, requires_grad=True)

    x, other, weight = leaf(64, heads, width), leaf(64, heads, width), leaf(1024)
    edge = leaf(1024, heads, width)
    aggregate_extreme(graph, x, weight).sum().backward()
    aggregate_messages(graph, x, edge, other, "sigmoid", weight, gain=other, value=other).sum().backward()
    for score in scores:
        term = (heads,) if score == "additive" else (heads, width)
        attend(
            graph, x, leaf(64, *term), leaf(64, *term), score, vector=leaf(heads, width) if score == "gatv2" else None,
            edge=leaf(1088, *term), edge_weight=weight, self_loops=True, keep=leaf(1088, heads),
        ).sum().backward()  # fmt: skip


def _call_every_width() -> None:
    """Widths share compiled kernels, so these are a few hundred."""
    _call_aggregate(itertools.product((torch.float32, torch.bfloat16), range(3, 513)), 3)


def _call_everything(thorough: bool) -> None:
    """No kernel runs, so the values are junk. No call here branches on them."""
    graph, cases = _graph(), [(torch.bfloat16, 47), (torch.float32, 256)]
    if thorough:
        cases += [(torch.float32, 7), (torch.float16, 64), (torch.float32, 1024), (torch.float64, 16)]
    _call_aggregate(cases, 3 if thorough else 1)
    for dtype, width in cases if thorough else [(torch.float32, 16)]:
        _call_messages(dtype, 4, width, ("additive", "gatv2", "dot") if thorough else ("gatv2",))
    for dtype, width in cases:
        x = torch.ones(64, width, dtype=dtype, requires_grad=True)
        dense(x, None, torch.ones(width), True, 0.5, "triton").sum().backward()
        for training in (True, False):
            norm = torch.nn.BatchNorm1d(width, dtype=sum_dtype(dtype)).train(training)
            batch_norm(x, norm, True, "triton").sum().backward()
        target, entropy = sharpened(x.detach(), 0.5, "triton")
        cross_entropy(x, target, "triton", entropy)
    Adjacency(graph).hops(torch.ones(64, 7), torch.ones(7), "row", True)
    Graph(graph.edge_index(), 64, "triton", check=False)
    with mock.patch("graphadv_kernels.graph.gpu.SORTED_AT_ONCE", 512):
        bodies("graph", "triton").group(*graph.edge_index(), 64, False)
    merged = with_candidates(CoalescedGraph(graph, torch.ones(1024), False), 1.0, 1, torch.zeros(64, dtype=torch.long))
    merge_values(torch.ones(1024, 3), graph, merged.graph, 0)
    ids, weight = graph.incoming.col, torch.ones(1024)
    bodies("sample", "triton").draw(graph.incoming, weight, ids, ids, 0, ids, 1, ids, ids, ids, ids, weight)
    for real in (torch.float32, torch.float64)[: 1 + thorough]:
        weight = torch.ones(1024, dtype=real)
        base = CoalescedGraph(graph, weight.clone(), True)
        sign_step_(weight, base.weight, base.weight, 0.1, 0.1, backend="triton")
        graph_step_(base, weight, 0.5, 1.0, 1.0, (weight, graph_step_(base, weight, weight, 0.1, 1.0)))
        edge_softmax(graph, torch.ones(1024, 4, dtype=real), weight)
        AbsentPairs(base, Box(0.1, 0.1, 0.01, 1)).product(torch.ones(7, 64, dtype=real), False)


def compiled_kernels(target: str, calls: Callable[[], None]) -> list[Any]:
    driver = mock.Mock(get_current_target=lambda: GPUTarget(*TARGETS[target]), get_current_device=lambda: target)
    launch, found = triton.JITFunction.run, {}

    def compile_only(self: Any, *arguments: Any, **named: Any) -> None:
        kernel = launch(self, *arguments, **named | {"warmup": True})
        found[kernel.hash] = kernel

    triton.runtime.driver.set_active(driver)
    with (
        mock.patch.object(triton.JITFunction, "run", compile_only),
        mock.patch("graphadv_kernels.graph.resolve_backend", lambda name, _: name.replace("auto", "cpu")),
        mock.patch("graphadv_kernels.step.resolve_backend", lambda *_: "triton"),
    ):
        calls()
    return list(found.values())


def describe(kernel: Any) -> Row:
    names, source = kernel.src.fn.arg_names, kernel.src
    constants = {names[path[0]]: value for path, value in source.constants.items()}
    shape = {name: constants[name] for name in ("FEATURES", "PIECES", "EDGES", "DOTS") if "DOTS" in constants}
    row: Row = {"kernel": kernel.name, "x": source.signature.get("x", "").lstrip("*"), **shape}
    if "ptx" not in kernel.asm:
        return row
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    registers, stack = re.findall(r"REG:(\d+) STACK:(\d+)", usage)[0]
    ptx = kernel.asm["ptx"]
    wide = len(re.findall(r"ld\.global\S*\.(?:v4\.[bfu]32|v2\.[bfu]64)", ptx))
    return row | {
        "registers": int(registers),
        "spilled bytes": int(stack),
        "16-byte loads": wide,
        "atomics": "atom." in ptx,
    }


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.triton_report", description=__doc__)
    parser.add_argument("target", choices=TARGETS)
    parser.add_argument("--quick", action="store_true", help="fewer widths, types and tile shapes")
    parser.add_argument("--widths", action="store_true", help="only aggregate, at every width from 3 to 512")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    calls = _call_every_width if options.widths else lambda: _call_everything(not options.quick)
    rows = [describe(kernel) for kernel in compiled_kernels(options.target, calls)]
    print(json.dumps(rows) if options.json else markdown(rows))


if __name__ == "__main__":
    main()

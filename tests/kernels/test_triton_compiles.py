import json
import re

import pytest

from tests.helpers import ROOT, run_python

pytest.importorskip("triton")


@pytest.mark.parametrize("target", ["sm_80", "sm_90"])
def test_every_kernel_compiles_without_spills_or_atomics(target):
    code = "from bench.triton_report import main; main()"
    rows = json.loads(run_python(code, target, "--quick", "--json", TRITON_INTERPRET="0"))
    sources = "".join(file.read_text() for file in (ROOT / "kernels").rglob("*.py"))
    assert {row["kernel"] for row in rows} == set(re.findall(r"^def (\w+_kernel)\(", sources, re.M))
    assert [row for row in rows if row["spilled bytes"] or row["atomics"]] == []
    assert all(row["16-byte loads"] for row in rows if row["kernel"] in ("spmm_kernel", "sign_step_kernel"))
    assert all(row["registers"] <= 96 for row in rows if row["kernel"] == "spmm_kernel")


def test_a_tuned_shape_is_kept_for_later_runs_on_the_same_gpu_model(tmp_path):
    """Launches do nothing here, and the stand-in benchmark favours the shape that it is told to."""
    code = """
        import itertools, sys
        from unittest import mock
        import torch, triton
        from triton.backends.compiler import GPUTarget
        from graphadv_kernels.aggregate import gpu
        from graphadv_kernels.graph.csr import CSR

        ids, x = torch.zeros(1 << 18, dtype=torch.int32), torch.ones(2, 64)
        driver = mock.Mock(get_current_target=lambda: GPUTarget("cuda", 90, 32))
        triton.runtime.driver.set_active(driver)
        triton.JITFunction.run = launch = mock.Mock()
        for model, fastest in [("A", 1), ("A", 2), ("B", 2)]:
            gpu._tuned.cache_clear()  # as in a new process
            gpu.gpu_model, turns = lambda device: model, itertools.count()
            driver.get_benchmarker = lambda: lambda call, **_: [float(next(turns) != fastest)] * 3
            gpu.spmm(CSR(ids[:3], ids, None, ids[:8].view(2, 4)), 1, x, None, None, None, None, x)
            print(launch.call_args.kwargs["EDGES"])
        """
    assert run_python(code, TRITON_INTERPRET="0", TRITON_CACHE_DIR=str(tmp_path)).split() == ["8", "8", "2"]


def test_a_missing_compiler_is_named_when_the_back_end_is_chosen(tmp_path):
    code = """
        import torch, triton
        from triton.backends.nvidia import driver
        from graphadv_kernels.runtime.backends import resolve_backend

        driver.CudaDriver.is_active, driver.library_dirs = staticmethod(lambda: True), lambda: []
        try:
            resolve_backend("auto", torch.device("cuda"))
        except RuntimeError as error:
            print(error)
        """
    printed = run_python(code, TRITON_INTERPRET="0", TRITON_CACHE_DIR=str(tmp_path), CC=str(tmp_path / "no-cc"))
    assert "no-cc" in printed and "a C compiler" in printed

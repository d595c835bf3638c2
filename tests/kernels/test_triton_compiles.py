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

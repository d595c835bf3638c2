import importlib.util

from tests.helpers import ROOT, run_python


def test_every_module_imports_on_its_own():
    """Each import runs in a fork of a process that has the libraries, and none of the package."""
    files = sorted((ROOT / "kernels/graphadv_kernels").rglob("*.py"))
    if importlib.util.find_spec("triton") is None:
        files = [file for file in files if "import triton" not in file.read_text()]
    names = [".".join(file.relative_to(ROOT / "kernels").with_suffix("").parts) for file in files]
    code = """
        import importlib, importlib.util, os, sys
        import numba.extending, torch
        if importlib.util.find_spec("triton"):
            import triton.language
        for name in sys.argv[1:]:
            if os.fork() == 0:
                importlib.import_module(name)
                os._exit(0)
            if os.wait()[1]:
                print(name, flush=True)
        """
    assert run_python(code, *(name.removesuffix(".__init__") for name in names)) == ""

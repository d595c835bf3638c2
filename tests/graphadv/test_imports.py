from tests.helpers import ROOT, run_python


def test_every_module_imports_on_its_own():
    files = (path.relative_to(ROOT).with_suffix("") for path in (ROOT / "graphadv").rglob("*.py"))
    names = [".".join(file.parts).removesuffix(".__init__") for file in files if file.name != "__main__"]
    code = """
        import importlib, sys
        for name in sys.argv[1:]:
            for loaded in [module for module in sys.modules if module.split(".")[0] == "graphadv"]:
                del sys.modules[loaded]
            print(importlib.import_module(name).__name__)
        """
    assert run_python(code, *names).split() == names

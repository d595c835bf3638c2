"""The examples, and the Python snippets of the README and the docs, run as written."""

import os
import re
import runpy
import shutil
from dataclasses import fields
from pathlib import Path

import pytest

from graphadv.settings import Settings
from tests.helpers import ROOT


@pytest.mark.parametrize(
    ("name", "last_line"), [("bare_kernel", "step 3"), ("accelerate", "same output"), ("own_loop", "scored nodes")]
)
def test_example(name, last_line, capsys):
    runpy.run_path(ROOT / "examples" / f"{name}.py")
    assert last_line in capsys.readouterr().out.splitlines()[-1]


@pytest.mark.parametrize(("name", "place"), [("heterogeneous", "graphs/acm"), ("link_prediction", "planetoid/Cora")])
def test_example_with_its_own_arguments(name, place, tmp_path, monkeypatch, capsys):
    """On the real graph where that is at hand."""
    source, folder = Path(os.environ.get("GRAPHADV_DATA", "-"), place), ""
    if source.is_dir():
        folder = shutil.copytree(source, tmp_path / source.name)
    monkeypatch.setattr("sys.argv", [name, str(tmp_path if folder and source.name == "Cora" else folder), "15"])
    runpy.run_path(ROOT / "examples" / f"{name}.py")
    plain, adversarial = (re.findall(r"\d\.\d+", line) for line in capsys.readouterr().out.splitlines())
    assert plain != adversarial
    assert float(adversarial[0]) > 0.6


@pytest.mark.parametrize("page", ["README.md", "docs/api.md", "docs/evaluate.md", "docs/guide.md"])
def test_snippets(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    scope = {}
    exec("\n".join(re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.S)), scope)
    assert scope["result"].metrics["test"] > 0.8


def test_every_setting_is_documented():
    manual = (ROOT / "docs/api.md").read_text()
    assert [entry.name for entry in fields(Settings) if f"`{entry.name}`" not in manual] == []

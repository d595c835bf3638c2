"""The examples, and the Python snippets of the README and the docs, run as written."""

import re
import runpy
from dataclasses import fields

import pytest

from graphadv.settings import Settings
from tests.helpers import ROOT


@pytest.mark.parametrize(
    ("name", "last_line"), [("bare_kernel", "step 3"), ("accelerate", "same output"), ("own_loop", "dice")]
)
def test_example(name, last_line, capsys):
    runpy.run_path(ROOT / "examples" / f"{name}.py")
    assert last_line in capsys.readouterr().out.splitlines()[-1]


@pytest.mark.parametrize("page", ["README.md", "docs/api.md"])
def test_snippets(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    scope = {}
    exec("\n".join(re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.S)), scope)
    assert scope["result"].metrics["test"] > 0.8


def test_every_setting_is_documented():
    manual = (ROOT / "docs/api.md").read_text()
    assert [entry.name for entry in fields(Settings) if f"`{entry.name}`" not in manual] == []

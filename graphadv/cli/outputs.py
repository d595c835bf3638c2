"""Checks of the paths that a command will write to, before it starts its work."""

import os
from argparse import Namespace
from collections.abc import Collection
from pathlib import Path


def check_writable(path: Path) -> None:
    if path.is_dir():
        raise ValueError(f"{path} is a folder, and a file is to be written there")
    if path.exists() and not path.is_file():  # a pipe or a device
        return
    folder = next(parent for parent in path.resolve().parents if parent.exists())
    if not folder.is_dir() or not os.access(folder, os.W_OK | os.X_OK):
        raise ValueError(f"{path} cannot be written: {folder} is {'read-only' if folder.is_dir() else 'not a folder'}")


def check_output(path: Path | None, options: Namespace, endings: Collection[str] | None = None) -> None:
    if path is None:
        return
    if endings is not None and path.suffix.lower() not in endings:
        raise ValueError(f"--out must end in one of {' '.join(sorted(filter(None, endings)))}, and {path} does not")
    check_writable(path)
    if path.is_file():
        inputs = [getattr(options, name, None) for name in ("data", "nodes", "split", "run")]
        inputs += getattr(options, "graphs", [])
        if any(given and os.path.exists(given) and path.samefile(given) for given in inputs):
            raise ValueError(f"{path} is an input of this command; choose another --out")
        if not options.overwrite:
            raise ValueError(f"{path} exists already; choose another --out, or pass --overwrite")

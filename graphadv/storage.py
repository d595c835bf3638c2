"""Files of nested tensors and plain values: written atomically, read without unpickling.

A file is a NumPy `.npz`, which is a zip with a checksum for each member. The member `header` is
UTF-8 JSON: `{"kind", "version", "content"}`. In `content`, `{"tensor": [member, dtype]}` stands for
a tensor, `{"items": [[key, value], ...]}` for a dict and `{"tuple": [...]}` for a tuple.
"""

import json
import os
import uuid
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

VERSION = 2


def write(path: str | os.PathLike[str], kind: str, content: Any) -> None:
    """Readers see the old file or the whole new one, even if the process dies on the way."""
    arrays: dict[str, Any] = {}

    def encode(value: Any) -> Any:
        if isinstance(value, Tensor):
            name, value = f"t{len(arrays)}", value.detach().cpu()
            arrays[name] = (value.view(torch.int16) if value.dtype == torch.bfloat16 else value).numpy()
            return {"tensor": [name, str(value.dtype).removeprefix("torch.")]}
        if isinstance(value, dict):
            return {"items": [[key, encode(item)] for key, item in value.items()]}
        if isinstance(value, tuple):
            return {"tuple": encode(list(value))}
        return [encode(item) for item in value] if isinstance(value, list) else value

    header = json.dumps({"kind": kind, "version": VERSION, "content": encode(content)})
    path = Path(path).resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex}.partial")
    try:
        with partial.open("xb") as file:
            np.savez(file, header=np.frombuffer(header.encode(), np.uint8), **arrays)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def read(path: str | os.PathLike[str], kind: str) -> Any:
    def decode(value: Any) -> Any:
        if isinstance(value, list):
            return [decode(item) for item in value]
        if not isinstance(value, dict):
            return value
        if "tensor" in value:
            name, dtype = value["tensor"]
            return torch.from_numpy(arrays[name]).view(getattr(torch, dtype))
        if "tuple" in value:
            return tuple(decode(value["tuple"]))
        return {key: decode(item) for key, item in value["items"]}

    with open(path, "rb") as file:
        try:
            with np.lib.npyio.NpzFile(file, allow_pickle=False) as arrays:
                header = json.loads(arrays["header"].tobytes())
                found, version = header["kind"], header["version"]
                if found == kind and version in (1, VERSION):
                    content = decode(header["content"])
                    return _from_version_1(content, kind) if version == 1 else content
        except (zipfile.BadZipFile, KeyError, ValueError, EOFError, OSError, NotImplementedError) as error:
            raise ValueError(f"{path} is damaged, or is not a graphadv {kind}: {error}") from None
    if found != kind:
        raise ValueError(f"{path} is a graphadv {found}, not a {kind}")
    raise ValueError(f"{path} has format version {version}; this graphadv reads versions 1 to {VERSION}")


def _from_version_1(content: dict[str, Any], kind: str) -> dict[str, Any]:
    """Its runs had none of these parts, and other defaults for GPR."""
    off = {"own_loss": 0.0, "size_prior": False, "standardise": False, "average": 0.0}
    if kind == "result":
        return content | {"settings": content["settings"] | off}
    recipe = {"model": "gated", "most_lam": 1.0, "settings": {}, "if_dense": {}, "blueprint": {}}
    return content | {"identity": content["identity"] | off, "recipe": recipe, "average": ([], 0)}

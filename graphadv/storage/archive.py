"""Files of nested tensors and plain values: written atomically, read without unpickling.

A file is a NumPy `.npz`, which is a zip with a checksum for each member. The member `header` is
UTF-8 JSON: `{"kind", "version", "content"}`. In `content`, `{"tensor": [member, dtype]}` stands for
a tensor, `{"items": [[key, value], ...]}` for a dict and `{"tuple": [...]}` for a tuple.
"""

import json
import os
import zipfile
from typing import Any

import numpy as np
import torch
from torch import Tensor

from graphadv.storage.files import replacing
from graphadv.storage.migrations import migrated

VERSION = 4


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
    with replacing(path) as partial, partial.open("wb") as file:
        np.savez(file, header=np.frombuffer(header.encode(), np.uint8), **arrays)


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
                if found == kind and version in range(1, VERSION + 1):
                    return migrated(decode(header["content"]), kind, version)
        except (zipfile.BadZipFile, KeyError, ValueError, EOFError, OSError, NotImplementedError) as error:
            raise ValueError(f"{path} is damaged, or is not a graphadv {kind}: {error}") from None
    if found != kind:
        raise ValueError(f"{path} is a graphadv {found}, not a {kind}")
    raise ValueError(f"{path} has format version {version}; this graphadv reads versions 1 to {VERSION}")

"""Read the graph and the tensors of a `.pt2` archive. Its pickles, libraries and guard code are never opened."""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from advbench import check_expansion, opened_archive
from advbench_plugins.loaders.exported.program import DTYPES, Unsupported

SCHEMA_MAJOR = 8


@dataclass(frozen=True)
class Archive:
    program: Mapping[str, Any]
    tensors: Mapping[str, Tensor]


def read_archive(path: Path) -> Archive:
    with opened_archive(path) as archive:
        members = {name.partition("/")[2]: name for name in archive.namelist()}
        if "models/model.json" not in members or "data/weights/model_weights_config.json" not in members:
            raise Unsupported(
                "has no graph with plain weights: it is compiled code, a pickle, or from PyTorch 2.8 or older"
            )
        program = json.loads(archive.read(members["models/model.json"]))
        if (version := program["schema_version"]["major"]) != SCHEMA_MAJOR:
            raise Unsupported(f"has format version {version}, and this advbench reads version {SCHEMA_MAJOR}")
        tensors: dict[str, Tensor] = {}
        for kind in ("weights", "constants"):
            config = json.loads(archive.read(members[f"data/{kind}/model_{kind}_config.json"]))["config"]
            if pickled := [name for name, entry in config.items() if entry["use_pickle"]]:
                raise Unsupported(f"stores {pickled[0][:100]} as a pickle, and loading that can run code")
            check_expansion(path, sum(_size(entry["tensor_meta"]) for entry in config.values()))
            files = {entry["path_name"] for entry in config.values()}
            contents = {file: bytearray(archive.read(members[f"data/{kind}/{file}"])) for file in files}
            for name, entry in config.items():
                tensors[name] = _tensor(contents[entry["path_name"]], entry["tensor_meta"])
    return Archive(program, tensors)


def _numbers(values: list[Mapping[str, int]]) -> list[int]:
    return [value["as_int"] for value in values]


def _size(meta: Mapping[str, Any]) -> int:
    return abs(math.prod(_numbers(meta["sizes"]))) * DTYPES[meta["dtype"]].itemsize


def _tensor(content: bytearray, meta: Mapping[str, Any]) -> Tensor:
    dtype = DTYPES[meta["dtype"]]
    flat = torch.frombuffer(content, dtype=dtype) if content else torch.empty(0, dtype=dtype)
    return flat.as_strided(_numbers(meta["sizes"]), _numbers(meta["strides"]), meta["storage_offset"]["as_int"]).clone()

"""A paper's experiments in one TOML file: the options of `run`, and a list of runs that each add their own."""

import os
from collections.abc import Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any

from advbench.base.errors import InputError, require, unknown
from advbench.base.storage import read_toml
from advbench.runs.request import Request, split_list, split_setting

_PATHS = ("model", "init", "teacher", "surrogate", "arch", "weights", "teacher_weights", "dataset")
_EXCLUSIVE = {"suite": "attack", "attack": "suite"}


def read_config(path: str | Path, **overrides: Any) -> list[Request]:
    """A request for each `[[runs]]`, or just one if there is none. Paths count from the file's folder."""
    path = Path(path).expanduser()
    shared = read_toml(path)
    runs = shared.pop("runs", None) or shared.pop("run", None) or [{}]
    require(
        isinstance(runs, list) and all(isinstance(each, dict) for each in runs),
        f"In {path}, start each run with [[runs]].",
    )
    shared, overriding = _options(shared, path, str(path)), Request(**overrides)
    given = {name: getattr(overriding, name) for name in overrides}
    runs = [_options(each, path, f"{path}, run {number}") for number, each in enumerate(runs, 1)]
    defenses = {name for each in (shared, *runs) for name in split_list(each.get("defense", ""))}
    requests = []
    for own in runs:
        options = _over(_over(shared, own), given)
        # A shared option of one run's defense does not concern the others.
        used = split_list(options.get("defense", ""))
        others = set() if "all" in used else defenses.difference(used)
        options["set"] = [each for each in options["set"] if split_setting(each)[0].rpartition(".")[0] not in others]
        requests.append(Request(**options))
    return list(dict.fromkeys(requests))


def _over(below: dict[str, Any], above: dict[str, Any]) -> dict[str, Any]:
    settings = {split_setting(each)[0]: each for layer in (below, above) for each in layer.get("set", ())}
    plugins = tuple(dict.fromkeys((*below.get("plugin", ()), *above.get("plugin", ()))))
    kept = {name: value for name, value in below.items() if _EXCLUSIVE.get(name) not in above}
    return kept | above | {"set": tuple(settings.values()), "plugin": plugins}


def _options(table: Mapping[str, Any], path: Path, where: str) -> dict[str, Any]:
    options, known = (
        {name.replace("-", "_"): value for name, value in table.items()},
        [each.name for each in fields(Request)],
    )
    for name in options.keys() - known:
        raise unknown(f"option in {where}:", name, known)
    try:
        request = Request(**options)
    except InputError as error:
        raise InputError(f"In {where}, {error}") from None

    def placed(text: str) -> str:
        return os.path.normpath(path.parent / Path(text).expanduser())

    options = {name: getattr(request, name) for name in options}
    for name in options.keys() & _PATHS:
        file = options[name].rpartition(":")[0] if ".py:" in options[name] else options[name]
        if file and Path(placed(file)).exists() and not (name in ("dataset", "arch") and file.isidentifier()):
            options[name] = placed(file) + options[name].removeprefix(file)
    return (
        options
        | {"plugin": tuple(map(placed, request.plugin))}
        | ({"out": placed(request.out)} if "out" in options else {})
    )

"""Write a small installable plugin package, with a working example and a test."""

import json
import re
from importlib.resources import files
from importlib.util import find_spec
from pathlib import Path
from string import Template

from advbench.base.errors import InputError, require
from advbench.plugins.registry import Registry
from advbench.plugins.validation import check_name


def new_plugin(kind: str, name: str, parent: Path) -> Path:
    """Write the package for a "defense" or an "attack" in a new folder under `parent`, and return that folder."""
    check_name(name, f"A new {kind}")
    words = re.findall(r"[A-Za-z0-9]+", name) or [kind]
    package, folder = "advbench_" + "_".join(words).lower(), parent / re.sub(r"[^\w-]+", "_", name).strip("_-")
    folder = parent / package if folder == parent else folder
    if taken := Registry().entries(f"{kind}s").get(name):
        raise InputError(f"{taken.origin} already defines the {kind} {name!r}. Choose another name.")
    require(not folder.exists(), f"{folder} already exists. Choose another name, or move that away.")
    require(find_spec(package) is None, f"A package named {package} is already installed. Choose another name.")
    values = {
        "kind": kind,
        "name": json.dumps(name, ensure_ascii=False),
        "class": "".join(word[0].upper() + word[1:] for word in ["my"] * words[0][0].isdigit() + [*words, kind]),
        "package": package,
        "distribution": package.replace("_", "-"),
    }
    layout = {
        "pyproject.toml": "pyproject.toml",
        f"src/{package}/__init__.py": f"{kind}.py",
        f"tests/test_{package}.py": "test.py",
    }
    for place, template in layout.items():
        text = Template((files(__package__) / "templates" / f"{template}.in").read_text("utf-8")).substitute(values)
        (folder / place).parent.mkdir(parents=True, exist_ok=True)
        (folder / place).write_text(text, "utf-8")
    return folder

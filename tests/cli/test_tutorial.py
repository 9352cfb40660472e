"""docs/plugins.md is true: its files are written and its commands run, on less data."""

import json
import os
import re
import runpy
import shlex
import site
import subprocess
import sys
import venv
from pathlib import Path

import pytest

from advbench.testing import check_plugin
from support import ROOT, cli, run_rows
from tiny_runs import write

PAGE = (ROOT / "docs" / "plugins.md").read_text("utf-8")
FIRST_STEPS, *EXAMPLES = (
    [shlex.split(line) for line in block.splitlines()] for block in re.findall(r"```sh\n(.*?)```", PAGE, re.DOTALL)
)
QUICKLY = ["--epochs", "1", "--n", "16"]


@pytest.fixture
def files():
    for block in re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL):
        write(re.match(r"# (\w+\.py)\n", block)[1], block)


@pytest.mark.skipif(os.name != "posix", reason="assumes the layout of a POSIX virtual environment")
def test_a_new_defense_reaches_a_published_table_in_four_commands():
    # An environment of its own, which borrows this one's libraries, so that nothing stays installed.
    venv.create("environment", symlinks=True)
    borrowed = "; ".join(f"site.addsitedir({folder!r})" for folder in site.getsitepackages())
    write(next(Path("environment").glob("lib/*/site-packages")) / "borrowed.pth", f"import site; {borrowed}")

    def there(*words):
        done = subprocess.run(["environment/bin/python", "-m", *words], capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    new, install, run, publish = FIRST_STEPS
    assert cli(*new[1:]).exit_code == 0
    assert len(Path("mixed/src/advbench_mixed/__init__.py").read_text().splitlines()) <= 25
    there(*install, "--no-index", "--no-deps", "--no-build-isolation")
    assert "mixed" in there(*run, *QUICKLY)
    assert cli(*publish[1:]).exit_code == 0
    for pattern in ("index.html", "*.md", "*.tex"):
        assert any("mixed" in path.read_text("utf-8") for path in Path("site").rglob(pattern))
    listed = {entry["name"]: entry for entry in json.loads(there("advbench", "list", "defenses", "--json"))["defenses"]}
    assert listed["mixed"]["options"] == {"clean_share": 0.25} and "advbench-mixed" in listed["mixed"]["origin"]


@pytest.mark.parametrize(("kind", "name"), [("defense", "=1+1"), ("attack", '<b>a_b&"c|d</b>'), ("attack", "é")])
def test_a_new_plugin_passes_its_own_test(kind, name, monkeypatch):
    assert cli("new-plugin", kind, name, "--out", "made").exit_code == 0
    (folder,) = Path("made").iterdir()
    monkeypatch.syspath_prepend(folder.resolve() / "src")
    tests = runpy.run_path(next(folder.glob("tests/test_*.py")))
    tests["test_keeps_the_contract"]()
    package = sys.modules.pop(next(folder.glob("src/*")).name)
    assert [each.name for each in getattr(package, f"advbench_{kind}s")()] == [name]


@pytest.mark.parametrize(("name", "complaint"), [("fbf", "already defines"), ("mine", "exists"), ("a,b", "commas")])
def test_new_plugin_overwrites_and_shadows_nothing(name, complaint):
    write("mine/notes.txt", "keep")
    result = cli("new-plugin", "defense", name)
    assert result.exit_code == 2 and complaint in result.stderr
    assert [path.name for path in Path().rglob("*")] == ["mine", "notes.txt"]


def test_the_examples_run_and_the_attacks_bite(files):
    paired, posterized, attacked, halved = (run_rows(*words[2:], *QUICKLY) for (words,) in EXAMPLES)
    assert [row["options"] for row in paired] == ["strength=0", ""]
    assert posterized[0]["pgd_eot@unrounded"] < posterized[0]["pgd_eot"]
    assert attacked[0]["momentum"] < attacked[0]["clean"]
    assert halved[0]["norm"] == "top-half"


def test_the_examples_keep_the_contracts(files):
    runpy.run_path("test_plugins.py")["test_contracts"]()
    with pytest.raises(AssertionError, match="not zero"):
        check_plugin(
            write("blunt.py", Path("posterize.py").read_text().replace("=StraightThrough", "=lambda same: same"))
        )

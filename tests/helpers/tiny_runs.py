"""Helpers for tests of whole runs, on tiny_plugin.py."""

import csv
import multiprocessing
import os
import sys
import textwrap
from pathlib import Path

import torch

from advbench.base.storage import read_tensors
from advbench.cli import main
from advbench.results.run_folder import RunFolder
from support import cli, run_rows

PLUGIN = Path(__file__).with_name("tiny_plugin.py")
TINY = ("--plugin", PLUGIN, "--preset", "tiny", "--device", "cpu")
NUDGED = (*TINY, "--suite", "one")
# Forking saves importing torch again, but autograd refuses it once it has threads for a GPU.
_PROCESSES = multiprocessing.get_context("spawn" if torch.cuda.is_available() else "fork")


def tiny_rows(*arguments):
    return run_rows(*NUDGED, *arguments)


def tiny_run(*arguments):
    return cli("run", *NUDGED, *arguments)


def write(name, text):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(textwrap.dedent(text))
    return name


def edit(name, old, new):
    text = Path(name).read_text()
    assert old in text
    Path(name).write_text(text.replace(old, new))


def boards(out="."):
    """Every board under a folder, timings aside."""
    return {
        path.name: [
            {name: value for name, value in row.items() if not name.endswith("_seconds")}
            for row in csv.DictReader(path.read_text("utf-8-sig").splitlines())
        ]
        for path in sorted(Path(out, "leaderboards").glob("*.csv"))
    }


def verdicts(out="."):
    """Every stored image, score and prediction under a folder."""
    return {
        (run.name, result, path.name, name): tensor.tolist()
        for run in RunFolder.all_in(Path(out))
        for result in run.results()
        for path in run.chunk_paths(result)
        for name, tensor in read_tensors(path)[0].items()
    }


def start(*arguments, log, before=None):
    """The command in a process of its own. `before` is called there first."""
    process = _PROCESSES.Process(target=_command, args=([str(word) for word in arguments], log, before))
    process.start()
    return process


def finish(process):
    process.join(120)
    if process.is_alive():
        process.kill()
    return process.exitcode


def _command(arguments, log, before):
    with Path(log).open("a", buffering=1) as file:
        sys.stdout = sys.stderr = file
        if before:
            before()
        try:
            main(arguments)
        except SystemExit as stop:
            file.flush()
            os._exit(stop.code or 0)

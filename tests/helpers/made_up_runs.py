"""Run records with chosen scores and no model behind them, for testing and timing the boards. Never publish them."""

import json
from pathlib import Path

import numpy as np

from advbench.base.storage import FORMAT_VERSION, slug
from advbench.results.run_folder import CLEAN, RunFolder


def _write(path, record):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps({"format_version": FORMAT_VERSION, **record}))


def first_right(right, n=100):
    return [1] * right + [0] * (n - right)


def _result(attack, scores, labels, **fields):
    predictions = [label if score > 0.5 else (label + 1) % 10 for score, label in zip(scores, labels, strict=True)]
    record = {"attack": attack, "created": "2020-01-01", "flags": [], "passes": 10 * len(scores), "seconds": 1.5}
    return record | {"scores": list(scores), "selection": None, "predictions": predictions, **fields}


def make_run(out, defense, n=100, clean=None, name=None, **fields):
    """A run that has met no attack yet. `fields` replace those of run.json."""
    record = {
        "defense": defense,
        "options": "",
        "arch": "net",
        "recipe": "short",
        "parameters": 61706,
        "flags": [],
        "dataset": "digits",
        "norm": "linf",
        "eps": 8 / 255,
        "seed": 0,
        "n": n,
        "train_seconds": 1234.5,
        "images": f"first-{n}",
        "weights": "none",
        "judge": {"version": 1},
        "request": {},
        **fields,
        "labels": [place % 10 for place in range(n)],
    }
    record.setdefault("model_key", f"key-{slug(defense)}-{record['seed']}")
    run = RunFolder(Path(out) / "runs" / (name or f"{slug(defense)}-{record['seed']}"))
    _write(run.result_path(CLEAN), _result(CLEAN, clean or [1] * n, record["labels"]))
    _write(run.record_path, record)
    return run


def add_attack(run, scores, attack="fast", suite="fast", ranks=True, version="1-a", options=(), **fields):
    name = f"{slug(attack)}-{version}-{len(options)}"
    result = _result(attack, scores, run.record["labels"], view="", version=version, ranks=ranks, **fields)
    _write(run.result_path(name), result)
    record = {"suite": suite, "columns": {attack: name}, "options": list(options), "command": "advbench run"}
    _write(run.path / "suites" / f"{slug(suite)}-{slug(attack)}-{len(options)}.json", record)
    return run


def add_random_rows(out, places, n):
    for place in places:
        generator = np.random.default_rng(place)
        scores = (generator.random(n) < generator.uniform(0.2, 0.7)).astype(int).tolist()
        add_attack(make_run(out, f"defense{place}", n), scores)

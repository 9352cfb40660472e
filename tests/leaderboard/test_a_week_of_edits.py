"""Boards stay true while their owner edits code and repeats commands."""

import random
from pathlib import Path

import numpy as np
import pytest
import torch

import advbench
from advbench.results.run_folder import RunFolder
from advbench.results.stored_result import StoredResult
from support import cli, run_rows
from tiny_plugin import blobs
from tiny_runs import PLUGIN, TINY, boards, edit, tiny_rows, write

MODEL = """
    from pathlib import Path

    import torch
    from tiny_plugin import blobs

    class Nearest(torch.nn.Linear):
        def __init__(self):
            super().__init__(36, 3)
            known, labels = blobs("train").batch(range(96))
            centres = torch.stack([known[labels == label].mean(0) for label in range(3)]).flatten(1)
            self.weight.data, self.bias.data = 2 * centres, -centres.square().sum(1)
            self.lean = float(Path(__file__).with_name("lean.txt").read_text())

        def forward(self, images):
            return super().forward(images.flatten(1)) + self.lean * torch.arange(3.0, device=images.device)
"""
WEAK = """
    import advbench

    class Weak(advbench.Attack):
        name = "weak"
        ranks = True

        def __call__(self, target, images, labels, threat, randomness):
            _, gradient = target.gradient(images, advbench.margin, labels)
            effort = advbench.per_image(randomness.uniform(1)[:, 0])
            return threat.project(images + effort * threat.eps * threat.direction(gradient), images)

    @advbench.hookimpl
    def advbench_attacks():
        return [Weak]
"""
IMAGES, LABELS = blobs("test").batch(range(48))


@pytest.fixture(autouse=True)
def files():
    write("net.py", MODEL)
    write("lean.txt", "0")
    write("weak.py", WEAK)


def weakly(*words):
    return run_rows(*TINY, "--plugin", "weak.py", "--attack", "weak", "--model", "net.py:Nearest", *words)[0]


def model_at(lean):
    model = advbench.import_file(Path("net.py").resolve()).Nearest()
    model.lean = lean
    return model


def best_images(eps, lean=0.0, count=48):
    return advbench.evaluate(model_at(lean), IMAGES[:count], LABELS[:count], eps, device="cpu")


def overall(eps="0.1"):
    return advbench.read_board(f"leaderboards/blobs_linf_{eps}.csv")


def test_a_dispute_survives_an_edit_and_counts_at_any_n_radius_and_seed():
    row, best = weakly("--eps", 0.1), best_images(0.1)
    assert advbench.judge(row["run"], best.adversarial, trust=True).lowered
    Path("net.py").write_text(Path("net.py").read_text() + "\ndef unrelated():\n    return 1\n")
    weakly("--eps", 0.1)
    (row,) = overall()
    assert row["worst"] == row["dispute"] == pytest.approx(100 * best.robust_accuracy, abs=1e-3)
    assert row["worst"] < row["weak"]
    assert weakly("--eps", 0.1, "--n", 20)["worst"] == pytest.approx(100 * float(best.scores[:20].mean()))
    assert weakly("--eps", 0.1001, "--seed", 3, "--name", "other")["worst"] <= row["worst"]
    assert cli("verify", "--trust").exit_code == 0


def test_an_earlier_row_falls_when_a_later_run_finds_more():
    before = weakly("--eps", 0.1)
    run_rows(*TINY, "--model", "net.py:Nearest", "--eps", 0.099, "--n", 40)
    assert overall()[0]["worst"] <= overall()[0]["on_record"] < before["worst"]
    assert cli("verify", "--trust").exit_code == 0


def test_only_runs_of_one_method_are_averaged():
    source = PLUGIN.read_text()
    words = "--plugin", write("own/methods.py", source), *TINY[2:], "--suite", "one", "--defense", "noisy"
    run_rows(*words, "--seed", "0,1,2")
    edit("own/methods.py", "self.strength * batch", "3 * self.strength * batch")
    assert "replaces" in cli("run", *words).stderr
    lines = (advbench.publish(formats="markdown").folder / "tables" / "blobs_linf_0.06.md").read_text().splitlines()
    assert sorted(line.split(" | ")[2] for line in lines if "| noisy" in line) == ["1", "2"]


def test_two_folders_models_of_one_name_both_stay(monkeypatch):
    for folder, lean in (("alice", "0"), ("bob", "0.3")):
        for name, text in (("net.py", MODEL), ("lean.txt", lean)):
            write(f"{folder}/{name}", text)
        with monkeypatch.context() as patch:
            patch.chdir(folder)
            tiny_rows("--model", "net.py:Nearest", "--out", "..", "--seed", len(folder))
            tiny_rows("--model", "net.py:Nearest", "--out", "..")
    assert len(overall("0.06")) == 4
    table = (advbench.publish(formats="markdown").folder / "tables" / "blobs_linf_0.06.md").read_text()
    assert table.count("| Nearest (") == 2


def test_attack_options_make_no_new_row():
    (before,) = tiny_rows("--defense", "noisy")
    tiny_rows("--defense", "noisy", "--set", "nudge.steps=1,5")
    for (row,) in boards().values():
        assert row["options"] == "" and float(row["worst"]) <= before["worst"]


def test_two_seeds_of_one_defense_are_never_called_better():
    first, second = tiny_rows("--defense", "noisy", "--seed", "0,1")
    comparison = advbench.compare(first["run"], second["run"])
    assert comparison.tie and comparison.about == "seeds"


def test_credits_reach_every_format():
    tiny_rows("--defense", "noisy", "--name", "ours")
    write(
        "credits.toml",
        '[ours]\ntitle = "Noisy AT"\nauthors = "Our lab"\nlink = "https://example.org/a"\ncitation = "k1"',
    )
    site = advbench.publish().folder
    assert r"Noisy AT~\cite{k1}" in (site / "leaderboard.tex").read_text()
    assert "[Noisy AT](https://example.org/a)" in (site / "leaderboard.md").read_text()
    assert all("Our lab" in next(site.glob(each)).read_text("utf-8") for each in ("rows/*", "robustbench/**/*.json"))


def test_test_images_that_were_trained_on_are_flagged():
    known, labels = (each.numpy() for each in blobs("train").batch(range(96)))
    for name, test in (("apart", IMAGES.numpy()), ("leaky", np.concatenate([IMAGES[:45], known[:3]]))):
        np.savez(f"{name}.npz", x_train=known, y_train=labels, x_test=test, y_test=LABELS.numpy())
        (row,) = tiny_rows("--defense", "noisy", "--dataset", f"{name}.npz", "--eps", 0.06)
        assert ("test-in-training" in row["flags"]) == (name == "leaky")


def test_large_images_take_under_a_tenth_of_their_floats_and_verify():
    images = torch.randint(256, (8, 3, 224, 224), dtype=torch.uint8)
    source = "import torch\ndef net():\n    return torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(150528, 2))"
    np.savez("large.npz", images=images.numpy(), labels=np.arange(8) % 2)
    for norm, eps in (("linf", "4/255"), ("l2", 3)):
        words = "--dataset", "large.npz", "--norm", norm, "--eps", eps, "--no-clean-check", "--out", norm
        (row,) = run_rows("--model", f"{write('large.py', source)}:net", *words)
        stored = sum(path.stat().st_size for path in Path(norm).glob("runs/*/images/fast*/*"))
        assert row["worst"] == 0 and stored < 0.1 * 4 * images.numel() * row["clean"] / 100
        assert cli("verify", "--trust", "--out", norm).exit_code == 0


class Lab:
    """Plays commands, and keeps its own account of which model each run had."""

    def __init__(self, chance):
        self.chance, self.lean, self.leans, self.own_files = chance, 0.0, {}, {}

    def run(self, out="."):
        n, eps, seed = (self.chance.choice(values) for values in ((24, 48), (0.08, 0.1), (0, 1)))
        words = *TINY, "--plugin", "weak.py", "--attack", "weak", "--model", "net.py:Nearest", "--no-clean-check"
        for row in run_rows(*words, "--n", n, "--eps", eps, "--seed", seed, "--out", out):
            assert self.leans.setdefault(row["run"], self.lean) == self.lean

    def set_lean(self, lean):
        self.lean = lean
        write("lean.txt", str(lean))

    def edit(self):
        if self.chance.random() < 0.5:
            self.set_lean(self.chance.choice([0.0, 0.2]))
        else:
            write("net.py", Path("net.py").read_text() + f"\nunrelated = {self.chance.random()}\n")

    def judge(self):
        if rows := [row for row in self.rows() if self.leans[row["run"]] == self.lean]:
            row = self.chance.choice(rows)
            advbench.judge(
                row["run"], best_images(row["eps"], self.lean, self.chance.randint(8, 24)).adversarial, trust=True
            )

    def merge(self):
        self.run("theirs")
        if "run it once more" in cli("merge", "theirs").stderr:
            for lean in sorted({*self.leans.values(), self.lean}, key=lambda each: each == self.lean):
                self.set_lean(lean)
                self.run()

    def withdraw(self):
        if len(rows := self.rows()) > 1:
            advbench.withdraw(self.chance.choice(rows)["run"], reason="a slip")

    def publish(self):
        advbench.publish(formats=self.chance.choice([["site"], ["latex", "markdown"]]))
        for name in ("site/notes.txt", "leaderboards/notes.txt", "credits.toml"):
            self.own_files.setdefault(write(name, f"# {name}") if name not in self.own_files else name, f"# {name}")

    def rows(self):
        return [
            row for path in Path("leaderboards").glob("*.csv") for row in advbench.read_board(path) if not row["suite"]
        ]

    def check(self):
        assert all(Path(name).read_text() == text for name, text in self.own_files.items())
        for row in self.rows():
            lean, count = self.leans[row["run"]], row["n"]
            right = (model := model_at(lean))(IMAGES[:count]).argmax(1) == LABELS[:count]
            for run in RunFolder.all_in(Path()):
                if self.leans[run.name] == lean and (run.counts or run.name == row["run"]):
                    for name in run.results().keys() - {"clean"}:
                        stored, shared = StoredResult(run, name), min(count, run.record["n"])
                        found = torch.cat(
                            [stored.images(rows, blobs("test")) for rows in stored.chunks(run.record["n"])]
                        )
                        found, labels = found[:shared], LABELS[:shared]
                        admitted = (found - IMAGES[:shared]).abs().amax((1, 2, 3)) <= row["eps"] + 1e-6
                        right[:shared] &= ~admitted | (model(found).argmax(1) == labels)
            assert row["worst"] == pytest.approx(100 * float(right.double().mean()), abs=1e-3)


@pytest.mark.parametrize("seed", range(1, 4))
def test_after_any_commands_each_figure_is_what_its_model_scores_on_the_best_images_on_record(seed):
    lab = Lab(chance := random.Random(seed))
    for step in [
        "run",
        *chance.choices(["run", "edit", "judge", "merge", "withdraw", "publish"], [4, 3, 2, 2, 1, 1], k=20),
    ]:
        getattr(lab, step)()
        lab.check()

"""Today's files stay readable, newer ones are refused, and records come back as they were written.

The samples in formats/ are kept as they are for as long as their version is read. To make those of a new version, run
this file as a script.
"""

import json
import os
import random
import re
import shutil
import tempfile
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import advbench
from advbench.base.storage import FORMAT_VERSION, read_record, read_tensors, replacing, write_record, write_tensors
from advbench.evaluation.chunks import Outcome
from advbench.evaluation.judge import Verdicts
from advbench.leaderboard.boards import update_all_boards
from advbench.results.run_folder import RunFolder
from advbench.results.stored_result import StoredResult
from advbench.runs.experiment import Experiment
from advbench.runs.planning import plan
from advbench.runs.request import Request
from advbench.training.checkpoint import UNFINISHED
from support import cli
from tiny_plugin import blobs
from tiny_runs import NUDGED, PLUGIN, tiny_run

FORMATS = Path(__file__).parents[1] / "formats"
SAMPLES = FORMATS / f"version-{FORMAT_VERSION}"
SAMPLED = ("--defense", "noisy", "--n", 8)


def tiny_experiment():
    return plan(Request("noisy", preset="tiny", plugin=(str(PLUGIN),), device="cpu"))[0]


def make_samples():
    def keep(_title, epoch, _model):
        if epoch.number == 3:
            shutil.copyfile(training.folder / UNFINISHED, SAMPLES / UNFINISHED)

    SAMPLES.mkdir(parents=True)
    os.chdir(PLUGIN.parent)
    with tempfile.TemporaryDirectory() as os.environ["ADVBENCH_CACHE"]:
        training = tiny_experiment().training
        training.obtain(torch.device("cpu"), [advbench.Observer("keep", keep)])
        assert cli("run", "--plugin", PLUGIN.name, *NUDGED[2:], *SAMPLED, "--out", SAMPLES).exit_code == 0
    for path in list(SAMPLES.rglob(".*")):
        shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)


@pytest.fixture(params=range(1, FORMAT_VERSION + 1))
def sample(request):
    shutil.copytree(FORMATS / f"version-{request.param}", ".", dirs_exist_ok=True)
    return RunFolder.all_in(Path())[0]


def test_the_sample_records_give_the_sample_boards(sample):
    (row,) = advbench.read_board("leaderboards/blobs_linf_0.06_one.csv")
    assert (row["defense"], row["n"], row["run"]) == ("noisy", 8, sample.name)
    shutil.rmtree("leaderboards")
    update_all_boards(Path())
    (derived,) = advbench.read_board("leaderboards/blobs_linf_0.06_one.csv")
    known = {name: value for name, value in row.items() if value not in (None, "") and name != "format_version"}
    assert {name: derived[name] for name in known} == pytest.approx(known, abs=0.01)


def test_the_sample_verifies_before_and_after_its_command_is_repeated(sample):
    assert cli("verify", "--plugin", PLUGIN).exit_code == 0
    result = tiny_run(*SAMPLED)
    assert result.exit_code == 0 and "epoch" not in result.stderr
    assert cli("verify", "--plugin", PLUGIN).exit_code == 0


def test_the_sample_checkpoint_gives_the_sample_predictions_on_the_sample_images(sample):
    model = Experiment(Request(model=str(sample.path), plugin=(str(PLUGIN),))).model.module
    (name,) = sample.results().keys() - {"clean"}
    images = StoredResult(sample, name).images(range(8), blobs("test"))
    assert model(images).argmax(1).tolist() == sample.results()[name]["predictions"]
    assert StoredResult(sample, name).rounds(range(8)) == [frozenset()]


def test_a_training_that_the_first_release_cached_is_found(sample):
    assert tiny_experiment().training.key == read_record(sample.model_path / "model.json")["key"]


def test_the_sample_unfinished_checkpoint_is_resumed(sample):
    folder = tiny_experiment().training.folder
    folder.mkdir(parents=True)
    shutil.copyfile(UNFINISHED, folder / UNFINISHED)
    shutil.rmtree(sample.model_path)
    assert re.findall(r"epoch (\d)/3", tiny_run(*SAMPLED).stderr) == ["3"]
    for kept, epoch in zip(
        read_tensors(Path(UNFINISHED))[1]["history"], read_record(folder / "model.json")["history"], strict=False
    ):
        assert kept.items() <= epoch.items()


def make_newer(path):
    if path.suffix == ".safetensors":
        tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
        save_file(tensors, path, {"advbench": json.dumps({"format_version": 99})})
    else:
        path.write_text(re.sub(r'(?m)(?<="format_version": )\d+|(?<=,)[12]$', "99", path.read_text()))


@pytest.mark.parametrize(
    ("spoil", "complaint"), [(make_newer, "format version 99"), (lambda path: path.write_bytes(b"{"), "")]
)
@pytest.mark.parametrize(
    "pattern",
    [
        "runs/*/run.json",
        "runs/*/results/nudge*",
        "runs/*/suites/*",
        "leaderboards/*_one.csv",
        "cache/*/model.json",
        "cache/*/weights.safetensors",
        f"cache/*/{UNFINISHED}",
    ],
)
def test_a_newer_or_damaged_file_is_refused_by_name_before_any_training(sample, pattern, spoil, complaint):
    folder = tiny_experiment().training.folder
    if UNFINISHED in pattern:
        folder.mkdir(parents=True)
        shutil.copyfile(UNFINISHED, folder / UNFINISHED)
    else:
        shutil.copytree(sample.model_path, folder)
    spoil(path := next(Path().glob(pattern)))
    spoilt = path.read_bytes()
    result = tiny_run("--defense", "normal,noisy")
    assert result.exit_code == 2 and str(path) in result.stderr and complaint in result.stderr
    assert "epoch 1/" not in result.stderr and path.read_bytes() == spoilt


def any_value(chance, depth=0):
    text = "".join(chance.choices('a=,"\\\n\0 é😀\ud800{}', k=chance.randint(0, 6)))
    plain = [text, None, True, chance.getrandbits(70), chance.random() * 10 ** chance.randint(-300, 300), 8 / 255]
    if depth > 2 or chance.random() < 0.6:
        return chance.choice(plain)
    items = [any_value(chance, depth + 1) for _ in range(chance.randint(0, 3))]
    return chance.choice([items, {f"{text}{place}": item for place, item in enumerate(items)}])


@pytest.mark.parametrize("seed", range(10))
def test_records_and_tensors_come_back_exactly(seed):
    chance = random.Random(seed)
    record = {f"field {place}": any_value(chance) for place in range(20)}
    write_record(Path("record.json"), record)
    assert read_record(Path("record.json")) == record

    tied = torch.randn(chance.randint(0, 3), 2, 3, 4).to(chance.choice([torch.bfloat16, torch.float64, torch.int64]))
    tensors = {"a": tied, "b": tied, "strided": tied.transpose(1, 3), "scalar": torch.tensor(torch.nan)}
    write_tensors(Path("tensors"), tensors, record)
    read, again = read_tensors(Path("tensors"))
    torch.testing.assert_close(read, tensors, rtol=0, atol=0, equal_nan=True)
    assert again == record


@pytest.mark.parametrize("seed", range(10))
def test_outcomes_come_back_exactly(seed):
    torch.manual_seed(seed)
    count, draws = seed + 1, 64 if seed % 2 else 1
    scores = torch.randint(draws + 1, (count,)).double() / draws
    verdicts = Verdicts(torch.rand(count, 1, 3, 2), scores, torch.rand(count).double(), torch.randint(-1, 3, (count,)))
    outcome = Outcome(verdicts, frozenset(["randomized"] * (draws > 1)), 7**seed, seed / 3)
    run = RunFolder(Path("run"))
    stored, rows = StoredResult(run, "attack"), range(250, 250 + count)
    stored.write(rows, outcome, earlier=[frozenset({"first"})])
    stored.finish({"attack": "attack"}, outcome)

    chunk, result = stored.read(rows, verdicts.images * 0), run.results()["attack"]
    assert all(map(torch.equal, chunk.verdicts, verdicts))
    assert (chunk.flags, chunk.passes, chunk.seconds) == (outcome.flags, outcome.passes, outcome.seconds)
    assert stored.rounds(rows) == [{"first"}, outcome.flags]
    assert (result["scores"], result["predictions"]) == (scores.tolist(), verdicts.predictions.tolist())
    assert ("nan-logits" in result["flags"]) == (-1 in result["predictions"])


def test_of_two_writers_of_one_file_one_wins_whole():
    with replacing(Path("file")) as slow:
        slow.write_text("slow")
        with replacing(Path("file")) as quick:
            quick.write_text("quick")
    assert [path.read_text() for path in Path().iterdir()] == ["quick"]


if __name__ == "__main__":
    make_samples()

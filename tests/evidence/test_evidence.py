import json
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from advbench import InputError
from advbench.base.storage import read_record, read_tensors, write_record, write_tensors
from advbench.evidence.dispute import judge
from advbench.evidence.merging import merge
from advbench.evidence.verification import verify
from advbench.leaderboard.board_file import read_board, write_board
from advbench.leaderboard.boards import update_all_boards
from advbench.publishing.publication import publish
from advbench.results.run_files import checksum
from advbench.results.run_folder import RunFolder
from support import QUICK, cli, linear_problem, run_rows, truly_robust

EPS = 0.008
MODELS = """
from pathlib import Path
import torch
from support import linear_problem

Path("imported").touch()

def linear():
    return linear_problem()[0]

def other():
    return linear_problem(seed=1)[0]

def dropout():
    class Dropout(torch.nn.Module):
        def forward(self, images):
            return 0.5 + torch.nn.functional.dropout(images - 0.5, 0.1)
    return torch.nn.Sequential(Dropout(), linear())

def tied():
    model = linear()
    model[1].weight.data[1:] = model[1].weight.data[0]
    model[1].bias.data[:] = model[1].bias.data[0] - torch.tensor([0, 0, 1, 1, 1])
    return model
"""
IDLE = """
from advbench import Attack, hookimpl

class Idle(Attack):
    name = "idle"
    ranks = True
    chunk_size = 40

    def __call__(self, target, images, labels, threat, randomness):
        return images

@hookimpl
def advbench_attacks():
    return [Idle]
"""
LINEAR = {"model": "models.py:linear", "dataset": "points.npz"}


def run_model(function="linear", *options, attack="pgd_eot"):
    Path("models.py").write_text(MODELS)
    Path("idle.py").write_text(IDLE)
    _, images, labels = linear_problem()
    np.savez("points.npz", images=images.permute(0, 2, 3, 1).numpy(), labels=labels.numpy())
    common = ["--dataset", "points.npz", "--eps", EPS, "--plugin", "idle.py"]
    common += ["--set", "pgd_eot.steps=2"] * (attack == "pgd_eot")
    (row,) = run_rows("--model", f"models.py:{function}", "--attack", f"idle,{attack}", *common, *options)
    return RunFolder(Path("runs", row["run"]).resolve())


@pytest.fixture(scope="module")
def trained_elsewhere(tmp_path_factory):
    out = tmp_path_factory.mktemp("elsewhere")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ADVBENCH_CACHE", str(out / "cache"))
        run_rows(*QUICK, "--defense", "normal", "--attack", "pgd_eot", "--set", "pgd_eot.steps=3", "--out", out)
    return out


@pytest.fixture
def run(trained_elsewhere, tmp_path):
    """A trained run and its board, as if copied from another machine: no cache, and another path."""
    for part in ("runs", "leaderboards"):
        shutil.copytree(trained_elsewhere / part, tmp_path / part)
    return RunFolder.all_in(tmp_path)[0]


def result_of(run, attack="pgd_eot"):
    return next(name for name in run.results() if name.startswith(attack))


def edit_record(path, change):
    change(record := read_record(path))
    write_record(path, record)


def edit_images(run, change, forge_checksum=False):
    (path, *_), result = run.chunk_paths(result_of(run)), run.result_path(result_of(run))
    tensors, record = read_tensors(path)
    tensors = {name: tensor.clone() for name, tensor in tensors.items()}
    change(tensors["steps"])
    write_tensors(path, tensors, record)
    if forge_checksum:
        edit_record(result, lambda record: record["checksums"].update({path.name: checksum(path)}))


def broken_image(run):
    clean, attacked = (run.results()[name]["scores"] for name in ("clean", result_of(run)))
    return next(place for place in range(len(clean)) if clean[place] > attacked[place])


def mismatch(*arguments):
    result = cli("verify", *arguments)
    assert result.exit_code == 1, result.output
    return result.stdout


def test_an_untouched_run_verifies_wherever_it_is_and_at_any_batch_size(run, tmp_path):
    (found,) = json.loads(cli("verify", "--json").stdout)
    assert (found["ok"], found["images"], found["board_rows"], found["notes"]) == (True, 64, 1, [])
    alone = shutil.move(run.path, tmp_path / "from a colleague")
    assert cli("verify", alone, "--batch-size", 3).exit_code == 0
    assert not (tmp_path / "cache").exists()


def test_verify_catches_a_score_edited_in_the_board(run, tmp_path):
    (path,) = tmp_path.glob("leaderboards/*.csv")
    (row,) = read_board(path)
    write_board(path, [row | {"worst": row["worst"] + 0.01}])
    assert "worst is" in mismatch("normal")
    assert "worst is" in mismatch("--records-only")
    assert "worst is" in mismatch(shutil.move(run.path, tmp_path / run.name), "--records-only")


def test_verify_checks_a_board_that_was_kept_elsewhere(run, tmp_path):
    (row,) = read_board(next(tmp_path.glob("leaderboards/*.csv")))
    write_board(copy := tmp_path / "paper" / "table.csv", [row])
    assert cli("verify", copy, "--records-only").exit_code == 0
    write_board(copy, [row | {"clean": 100.0}])
    assert "table.csv: clean is 100.0" in mismatch(copy, "--records-only")


def test_verify_catches_a_run_passed_off_at_a_larger_radius(run, tmp_path):
    edit_record(run.record_path, lambda record: record.update(eps=0.3))
    shutil.rmtree(tmp_path / "leaderboards")
    assert "run.json was edited" in mismatch()


@pytest.mark.parametrize("forged", [("scores",), ("scores", "predictions")])
def test_verify_catches_a_score_edited_in_the_record_and_the_board(run, tmp_path, forged):
    place = broken_image(run)

    def forge(record):
        for name in forged:
            record[name][place] = 1 if name == "scores" else run.record["labels"][place]

    edit_record(run.result_path(result_of(run)), forge)
    update_all_boards(tmp_path)
    assert f"disagree on 1, starting with image {place}." in mismatch()


def test_verify_catches_the_smallest_edit_to_an_image(run):
    edit_images(run, lambda steps: steps.mul_(1 - 1e-7))
    assert "was changed after" in mismatch()


def test_verify_catches_an_edited_image_whose_checksum_was_forged(run):
    place = broken_image(run)
    edit_images(run, lambda steps: steps[place].fill_(1e-9), forge_checksum=True)
    assert f"starting with image {place}." in mismatch()
    edit_images(run, lambda steps: steps[place].fill_(0.5), forge_checksum=True)
    assert "outside the linf 0.1 ball" in mismatch()


def test_verify_catches_swapped_weights_even_with_a_forged_digest(run):
    weights, _ = read_tensors(path := run.model_path / "weights.safetensors")
    write_tensors(path, {name: tensor.flip(0) if tensor.ndim == 2 else tensor for name, tensor in weights.items()}, {})
    digest = mismatch().partition("weights have digest ")[2].partition(",")[0]
    edit_record(run.record_path, lambda record: record.update(weights=digest))
    assert "clean: the record says" in mismatch()


@pytest.mark.parametrize("lost", ["results/pgd*.json", "images/pgd*/*.safetensors"])
def test_verify_catches_deleted_evidence(run, lost):
    next(run.path.glob(lost)).unlink()
    assert "is missing" in mismatch()


def test_records_without_images_are_not_called_verified(run, tmp_path):
    shutil.rmtree(run.path / "images")
    assert (cli("verify").exit_code, cli("verify", "--records-only").exit_code) == (2, 0)
    assert "Adversarial images" not in (publish().folder / "rows" / f"{run.name}.html").read_text("utf-8")
    shutil.rmtree(run.path)
    assert "folder is not here" in cli("verify", "--records-only").stdout


def test_an_evidence_archive_verifies_and_merges_on_its_own(run, tmp_path):
    assert cli("publish", "--evidence", "--examples", 2).exit_code == 0
    page = (tmp_path / "site" / "rows" / f"{run.name}.html").read_text("utf-8")
    assert page.count("data:image/png") == 2 * 3
    archive, rows = tmp_path / "site" / "evidence" / f"{run.name}.zip", read_board(next(tmp_path.glob("lead*/*.csv")))
    for part in ("runs", "leaderboards"):
        shutil.rmtree(tmp_path / part)
    (found,) = verify(archive)
    assert (found.ok, found.images, found.board_rows) == (True, 64, 1)
    assert read_board(merge(archive, "critic").boards[0]) == rows


def test_a_later_run_does_not_supersede_a_colleagues_row():
    theirs = run_model("linear", "--out", "theirs", attack="idle")
    merge("theirs")
    Path("models.py").write_text(MODELS.replace("linear_problem()", "linear_problem(seed=2)"))
    options = ["--dataset", "points.npz", "--eps", EPS, "--plugin", "idle.py", "--attack", "idle"]
    (ours,) = run_rows("--model", "models.py:linear", *options)
    assert {row["run"] for row in read_board(f"leaderboards/points_linf_{EPS}.csv")} == {theirs.name, ours["run"]}


def test_an_archive_writes_nothing_but_records_inside_its_folder(run, tmp_path, monkeypatch):
    archive = publish(formats=["markdown"], evidence=True).folder / "evidence" / f"{run.name}.zip"
    with zipfile.ZipFile(archive, "a") as zipped:
        for name in ("../stray.json", "runs/../../stray.json", f"{tmp_path}/stray.json", f"runs/{run.name}/stray.py"):
            zipped.writestr(name, "{}")
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    assert merge(archive, "critic").added == [run.name]
    assert not list(tmp_path.rglob("stray*"))
    archive.write_bytes(archive.read_bytes()[:5000])
    assert "not a sound zip file" in cli("verify", archive).stderr


def test_nothing_is_imported_because_a_record_names_it():
    run = run_model()
    Path("imported").unlink()
    edit_record(run.record_path, lambda record: record["request"].update(plugin=["models.py"]))
    for command in (["verify", run.path], ["judge", run.path, "points.npz"], ["merge", ".", "--out", "x"], ["publish"]):
        result = cli(*command)
        assert (result.exit_code == 2) == (command[0] in ("verify", "judge"))
        assert ("--model models.py:linear --dataset" in result.output) == (result.exit_code == 2)
    assert not Path("imported").exists()
    assert verify(**LINEAR)[0].ok
    assert verify(trust=True)[0].ok
    assert "weights have digest" in verify(**LINEAR | {"model": "models.py:other"})[0].problems[0]
    _, images, labels = linear_problem()
    np.savez("points.npz", images=images.permute(0, 2, 3, 1).numpy() * 0.999, labels=labels.numpy())
    assert "test images have digest" in verify(**LINEAR)[0].problems[0]


def test_only_a_true_tie_may_fall_the_other_way():
    run = run_model("tied")
    labels, path = run.record["labels"], run.result_path("clean")

    def claim(prediction):
        scores = [int(label == prediction) for label in labels]
        for name in run.results():
            edit_record(
                run.result_path(name), lambda record: record.update(scores=scores, predictions=[prediction] * 64)
            )
        update_all_boards(Path())
        return verify(trust=True)[0]

    assert read_record(path)["predictions"] == [0] * 64
    assert (found := claim(1)).ok
    assert "tied to within rounding" in found.notes[0]
    assert not claim(2).ok


@pytest.mark.parametrize(
    ("function", "options", "replays"),
    [("linear", ["--defense", "input_noise", "--set", "input_noise.sigma=0.02"], True), ("dropout", [], False)],
)
def test_wrapped_and_random_models_verify_and_their_edits_do_not(function, options, replays):
    run = run_model(function, *options)
    assert any(0 < score < 1 for score in run.results()[result_of(run)]["scores"])
    (found,) = verify(trust=True, batch_size=5)
    assert (found.ok, not found.notes) == (True, replays), found

    def forge(record):
        scores = record["scores"]
        for place in [scores.index(min(scores))] if replays else range(64):
            scores[place] = min(1, scores[place] + (1 if replays else 8) / 64)

    edit_record(run.result_path(result_of(run)), forge)
    update_all_boards(Path())
    assert "the record says" in verify(trust=True)[0].problems[0]


def best_images():
    """The exact worst case for the linear model: for each image, the corner that favours its most reachable rival."""
    model, images, labels = linear_problem()
    weight = model[1].weight.detach()
    corners = images[:, None] + EPS * (weight - weight[labels][:, None]).sign().view(64, 5, 3, 8, 8)
    logits = model(corners.flatten(0, 1)).view(64, 5, 5).detach()
    lead = logits.amax(2) - logits[range(64), :, labels]
    return corners[range(64), lead.argmax(1)], 100 * truly_robust(model, images, labels, EPS).double().mean().item()


def overall_row():
    return read_board(f"leaderboards/points_linf_{EPS}.csv")[0]


def test_better_images_lower_the_overall_row_to_the_exact_answer():
    run, (images, truth) = run_model(attack="idle"), best_images()
    assert 0 < truth < overall_row()["worst"] == 100
    np.savez("half.npz", images=images.flip(0)[:32].permute(0, 2, 3, 1).numpy(), indices=range(63, 31, -1))
    assert truth < judge("linear", "half.npz", **LINEAR).worst_after < 100
    torch.save({"adv_complete": images}, "all.pt")
    result = cli("judge", run.name, "all.pt", "--trust", "--by", "A. <Critic>")
    assert f"to {truth:.2f}%" in result.stdout
    assert overall_row()["worst"] == overall_row()["dispute"] == pytest.approx(truth)
    assert read_board(f"leaderboards/points_linf_{EPS}_custom.csv")[0]["worst"] == pytest.approx(truth)
    assert verify(**LINEAR)[0].ok
    site = publish().folder
    assert "disputed" in (site / "index.html").read_text("utf-8")
    assert "A. &lt;Critic&gt;" in (site / "rows" / f"{run.name}.html").read_text("utf-8")

    records = set(run.results())
    save_file({"x": linear_problem()[1]}, "clean.safetensors")
    for no_better in ("all.pt", "clean.safetensors"):
        assert not judge("linear", no_better, **LINEAR).lowered
    assert set(run.results()) == records


def test_a_dispute_of_a_random_model_meets_draws_that_were_not_public():
    run = run_model("linear", "--defense", "input_noise", "--set", "input_noise.sigma=0.02", attack="idle")
    ruling = judge(run.path, best_images()[0], **LINEAR)
    assert ruling.worst_before > ruling.worst_after == overall_row()["worst"]
    assert run.results()[result_of(run, "dispute")]["judge_seed"] != run.record["seed"]
    assert verify(**LINEAR)[0].ok


def test_inadmissible_images_and_other_models_are_refused_and_change_nothing():
    run, (images, _) = run_model(attack="idle"), best_images()
    one_off = images.clone()
    one_off[5, 0, 0, 0] += 3 * EPS
    for submission, cause in [
        (one_off, "1 of 64 images outside the linf"),
        (images.flip(0), "outside the linf"),
        (images * 255, "must be uint8 or floats in"),
        (images.index_fill(0, torch.tensor([3]), torch.nan), "nan"),
        (images[:, :1], "Give N×3×8×8"),
        ({"images": images[:2], "indices": [1, 1]}, "none of them twice"),
        ({"images": images[:1], "indices": [-1]}, "whole numbers from 0"),
        ({"images": images[:1], "indices": [64]}, "no image among the 64"),
        ({"images": images, "labels": [0] * 64}, "not those of the test images"),
        ("missing.npz", "not a file"),
    ]:
        with pytest.raises(InputError, match=f"(?i){cause}"):
            judge(run.path, submission, **LINEAR)
    with pytest.raises(InputError, match="not the model"):
        judge(run.path, images, **LINEAR | {"model": "models.py:other"})
    assert overall_row()["worst"] == 100

import csv
import io
import json
import os
import shutil

import pytest

from advbench import InputError
from advbench.evidence.merging import merge
from advbench.leaderboard.board_file import read_board
from advbench.leaderboard.boards import update_all_boards
from advbench.leaderboard.comparison import compare
from advbench.leaderboard.withdrawal import withdraw
from advbench.publishing.publication import publish
from advbench.results.run_folder import RunFolder
from made_up_runs import add_attack, first_right, make_run
from support import cli


def board(out, suite=""):
    update_all_boards(out)
    path = out / "leaderboards" / f"digits_linf_8-255{suite and '_'}{suite}.csv"
    return {row["run"]: row for row in read_board(path)} if path.exists() else {}


def test_the_overall_board_takes_each_images_worst_over_every_suite(tmp_path):
    run = add_attack(make_run(tmp_path, "a"), first_right(60))
    add_attack(run, first_right(70)[::-1], "square", "blackbox", ranks=False)
    row = board(tmp_path)["a-0"]
    assert (row["fast"], row["square"], row["worst"], row["passes"]) == (60, 70, 30, 30)
    assert board(tmp_path, "blackbox")["a-0"]["worst"] == 70


def test_a_model_that_met_no_white_box_search_is_not_ranked(tmp_path):
    add_attack(make_run(tmp_path, "a"), first_right(60))
    add_attack(make_run(tmp_path, "b"), first_right(99), "square", "blackbox", ranks=False)
    assert list(board(tmp_path)) == ["a-0"]


def test_a_search_with_changed_options_is_marked_until_the_default_one_has_run(tmp_path):
    run = add_attack(make_run(tmp_path, "a"), first_right(90), options=["fast.budget=0.01"])
    assert board(tmp_path)["a-0"]["flags"] == "custom-attack-options"
    add_attack(run, first_right(50))
    assert (board(tmp_path)["a-0"]["flags"], board(tmp_path)["a-0"]["worst"]) == ("", 50)


def test_a_break_under_another_seed_or_name_counts_for_the_same_model(tmp_path):
    add_attack(make_run(tmp_path, "a", model_key="same"), first_right(60))
    assert board(tmp_path)["a-0"]["worst"] == 60
    add_attack(make_run(tmp_path, "renamed", seed=1, model_key="same"), first_right(70)[::-1])
    add_attack(make_run(tmp_path, "a", name="other-images", model_key="same", images="others"), first_right(0))
    assert {run: row["worst"] for run, row in board(tmp_path).items()} == {
        "a-0": 30,
        "renamed-1": 30,
        "other-images": 0,
    }
    withdraw("renamed", tmp_path)
    assert board(tmp_path)["a-0"]["worst"] == 30, "a break stays a fact"


def test_versions_of_an_attack_are_never_mixed_unmarked(tmp_path):
    old = add_attack(make_run(tmp_path, "old"), first_right(60), created="2030")
    assert board(tmp_path)["old-0"]["flags"] == ""
    add_attack(make_run(tmp_path, "new"), first_right(50), version="2-b")
    assert [row["flags"] for row in board(tmp_path, "fast").values()] == ["other-version:fast", ""]
    add_attack(old, first_right(55), version="2-b")
    assert board(tmp_path, "fast")["old-0"]["flags"] == ""
    assert board(tmp_path)["old-0"]["flags"] == "mixed-versions:fast"


def test_a_row_without_its_folder_stays_and_is_still_marked(tmp_path):
    gone = add_attack(make_run(tmp_path, "gone"), first_right(60))
    board(tmp_path)
    shutil.rmtree(gone.path)
    add_attack(make_run(tmp_path, "new"), first_right(50), version="1-edited")
    assert (board(tmp_path)["gone-0"]["worst"], board(tmp_path)["gone-0"]["flags"]) == (60, "other-version:fast")


def test_only_changed_records_are_read_again_and_no_edit_is_missed(tmp_path, monkeypatch):
    changed = add_attack(make_run(tmp_path, "a"), first_right(60))
    add_attack(make_run(tmp_path, "b"), first_right(50))
    board(tmp_path)
    read, results = [], RunFolder.results
    monkeypatch.setattr(RunFolder, "results", lambda run: read.append(run.name) or results(run))
    before = (path := changed.result_path("fast-1-a-0")).stat()
    add_attack(changed, first_right(40))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert board(tmp_path)["a-0"]["worst"] == 40
    assert read == ["a-0"]


def test_a_board_of_a_newer_format_is_refused_and_left_alone(tmp_path):
    add_attack(make_run(tmp_path, "a"), first_right(60))
    path = update_all_boards(tmp_path)[0]
    path.write_text(newer := path.read_text().replace(",2\n", ",99\n").replace("worst_low", "lower"))
    with pytest.raises(InputError, match="format version 99"):
        update_all_boards(tmp_path)
    assert path.read_text() == newer


def test_a_users_copy_of_a_board_is_left_alone(tmp_path):
    run = add_attack(make_run(tmp_path, "a"), first_right(60))
    path = update_all_boards(tmp_path)[0]
    copy = shutil.copy(path, path.with_stem(f"{path.stem}_submitted"))
    add_attack(run, first_right(10), "other")
    assert (board(tmp_path)["a-0"]["worst"], read_board(copy)[0]["worst"]) == (10, 60)


def test_an_attack_cannot_take_the_place_of_a_fixed_column(tmp_path):
    add_attack(make_run(tmp_path, "a"), first_right(60), "seed")
    assert (board(tmp_path)["a-0"]["seed"], board(tmp_path)["a-0"]["seed (attack)"]) == (0, 60)


@pytest.mark.parametrize("damage", [{"scores": [1]}, {"scores": [2] * 100}, {"scores": ["x"] * 100}, {"passes": None}])
def test_a_damaged_result_is_named(tmp_path, damage):
    path = add_attack(make_run(tmp_path, "a"), first_right(60)).result_path("fast-1-a-0")
    path.write_text(json.dumps(json.loads(path.read_text()) | damage))
    with pytest.raises(InputError, match=r"fast-1-a-0\.json is damaged"):
        update_all_boards(tmp_path)


@pytest.fixture
def saved(tmp_path):
    for place, name in enumerate(["=1+1", 'a;b,"c"', "'quoted", "123", "NA", "naïve"]):
        add_attack(make_run(tmp_path, name, n=7, name=f"run{place}"), first_right(place, 7))
    return update_all_boards(tmp_path)[0]


def resave(path, change=lambda lines: lines, delimiter=",", ending="\n", prefix=""):
    lines = change(list(csv.reader(io.StringIO(path.read_text("utf-8")))))
    csv.writer(text := io.StringIO(), delimiter=delimiter, lineterminator=ending).writerows(lines)
    path.write_bytes((prefix + text.getvalue()).encode())


def replaced(old, new):
    return lambda lines: [[new if cell == old else cell for cell in line] for line in lines]


def german(lines):
    numbers = [[cell.replace(".", ",") for cell in line] for line in lines]
    return replaced("1234,5", "1.234,5")(replaced("61706", "61.706")(numbers))


@pytest.mark.parametrize(
    "how",
    [
        {"prefix": "\ufeff", "ending": "\r\n"},
        {"delimiter": ";", "prefix": "sep=;\n"},
        {"delimiter": "\t"},
        {"delimiter": ";", "change": german},
        {"change": lambda lines: [line[::-1] for line in lines]},
        {"change": lambda lines: [["Our results"], [], lines[0], [""] * 30, *lines[1:], [], []]},
        {"change": lambda lines: [[*line, "", ""] for line in lines]},
        {"change": lambda lines: [[*line, "see 4.2" if place else "Notes"] for place, line in enumerate(lines)]},
        {"change": replaced("net", " net\xa0")},
        {"change": replaced("61706", "61,706")},
        {"change": replaced(repr(8 / 255), "0.031372549")},
        {"change": replaced(repr(8 / 255), "0.03")},
    ],
)
def test_a_board_that_a_spreadsheet_saved_reads_the_same(saved, how):
    rows, before = read_board(saved), saved.read_bytes()
    assert {row["defense"] for row in rows} == {"=1+1", 'a;b,"c"', "'quoted", "123", "NA", "naïve"}
    resave(saved, **how)
    assert saved.read_bytes() != before
    assert read_board(saved) == rows


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (replaced("worst", "robust"), "lacks the column worst"),
        (replaced("fast", "worst"), "column worst twice"),
        (replaced("100.0", "#VALUE!"), "line 2, column clean: '#VALUE!' is not a number"),
        (replaced("100.0", "1000"), "is not a percentage"),
        (replaced("100.0", "nan"), "is not a number"),
        (replaced("7", ""), "column n: '' must not be empty"),
        (lambda lines: lines[1:], "is not a board"),
    ],
)
def test_a_board_that_cannot_be_read_names_the_cause(saved, change, cause):
    resave(saved, change)
    result = cli("publish", saved)
    assert result.exit_code == 2
    assert cause in result.stderr


def test_notes_added_to_a_board_are_not_overwritten(saved, tmp_path):
    resave(saved, lambda lines: [[*line, "Notes"] for line in lines[:1]] + [[*line, "mine"] for line in lines[1:]])
    assert cli("merge").exit_code == 0 and "mine" in saved.read_text("utf-8")


def test_a_numeric_column_of_the_users_is_kept_and_is_no_attack(saved, tmp_path):
    resave(
        saved, lambda lines: [[*line, "my_gpu_hours"] for line in lines[:1]] + [[*line, "12.5"] for line in lines[1:]]
    )
    assert "my_gpu_hours" not in (publish(formats="markdown").folder / "leaderboard.md").read_text("utf-8")
    add_attack(make_run(tmp_path, "later"), first_right(10))
    update_all_boards(tmp_path)
    kept = {row["defense"]: row["my_gpu_hours"] for row in csv.DictReader(saved.read_text("utf-8-sig").splitlines())}
    assert kept.pop("later") == "" and set(kept.values()) == {"12.5"}


def test_a_withdrawn_row_leaves_every_board_and_can_come_back(tmp_path):
    add_attack(make_run(tmp_path, "a"), first_right(60))
    before = board(tmp_path)
    assert cli("withdraw", "a", "--reason", "trained on the test set").exit_code == 0
    assert not list(tmp_path.glob("leaderboards/*.csv"))
    assert cli("withdraw", "a", "--undo").exit_code == 0
    assert board(tmp_path) == before


def test_a_name_that_fits_several_runs_or_none_is_refused(tmp_path):
    for seed in (0, 1):
        add_attack(make_run(tmp_path, "trades", seed=seed), first_right(60))
    assert "trades-1" in cli("withdraw", "trades").stderr
    assert "Did you mean 'trades'" in cli("withdraw", "trads").stderr
    assert len(board(tmp_path)) == 2


def test_compare_counts_the_images_that_only_one_row_keeps(tmp_path):
    add_attack(make_run(tmp_path, "a"), [1] * 50 + [1] * 9 + [0] * 1 + [0] * 40)
    add_attack(make_run(tmp_path, "b"), [1] * 50 + [0] * 9 + [1] * 1 + [0] * 40)
    found = json.loads(cli("compare", "a", "runs/b-0", "--json").stdout)
    assert [found[key] for key in ("difference", "a_better", "b_better", "tie", "about")] == [8, 9, 1, False, "models"]
    assert found["p_value"] == pytest.approx(2 * (1 + 10) / 2**10)
    assert 0 < found["low"] < 8 < found["high"]
    assert "A is better." in cli("compare", "a", "b").stdout
    assert compare("a", "b", column="clean").tie


def test_compare_averages_seeds_and_says_when_attacks_differ(tmp_path):
    for seed, right in enumerate((60, 70)):
        add_attack(make_run(tmp_path, "a", seed=seed), first_right(right))
    add_attack(add_attack(make_run(tmp_path, "b"), first_right(60)), first_right(50), "square")
    found = compare("a", "b")
    assert (found.a, found.b, compare("a", "b", column="fast").b) == (65, 50, 60)
    assert "Only b met square" in found.notes[0]


@pytest.mark.parametrize("other", [{"n": 50}, {"images": "others"}, {"eps": 4 / 255}, {"norm": "l2"}])
def test_compare_refuses_rows_that_cannot_be_paired(tmp_path, other):
    add_attack(make_run(tmp_path, "a"), first_right(60))
    add_attack(make_run(tmp_path, "b", **other), first_right(30, other.get("n", 100)))
    with pytest.raises(InputError, match="same images and threat"):
        compare("a", "b")


def test_compare_picks_one_radius_of_a_sweep(tmp_path):
    for name, levels, right in [("a", 4, 70), ("a", 8, 60), ("b", 4, 50), ("b", 8, 20)]:
        add_attack(make_run(tmp_path, name, name=f"{name}{levels}", eps=levels / 255), first_right(right))
    assert "--eps" in cli("compare", "a", "b").stderr
    assert compare("a", "b", eps="8/255").difference == 40


def test_merging_keeps_every_run_and_every_break_and_can_be_repeated(tmp_path):
    ours, theirs = tmp_path / "ours", tmp_path / "theirs"
    add_attack(make_run(ours, "a"), first_right(60))
    add_attack(make_run(theirs, "a"), first_right(70)[::-1])
    add_attack(make_run(theirs, "b"), first_right(50))
    merged = merge(theirs, ours)
    assert (merged.added, merged.extended) == (["b-0"], ["a-0"])
    assert {run: row["worst"] for run, row in board(ours).items()} == {"b-0": 50, "a-0": 30}
    assert merge([theirs / "runs", theirs / "runs" / "a-0"], ours).unchanged == ["a-0", "b-0", "a-0"]


def test_somebody_elses_withdrawal_takes_down_no_row_of_ours(tmp_path):
    ours, theirs = tmp_path / "ours", tmp_path / "theirs"
    for out, name in [(ours, "a"), (theirs, "a"), (theirs, "b")]:
        add_attack(make_run(out, name), first_right(60))
    for name in "ab":
        withdraw(name, theirs)
    merge(theirs, ours)
    assert list(board(ours)) == ["a-0"]


def test_a_merge_with_one_bad_run_copies_nothing(tmp_path):
    ours, theirs = tmp_path / "ours", tmp_path / "theirs"
    add_attack(make_run(ours, "z"), first_right(60))
    add_attack(make_run(theirs, "a"), first_right(60))
    add_attack(make_run(theirs, "z", weights="other"), first_right(10))
    with pytest.raises(InputError, match="differ in weights"):
        merge(theirs, ours)
    assert list(board(ours)) == ["z-0"]


def test_a_merge_copies_no_code_follows_no_link_and_stays_in_its_folder(tmp_path):
    ours, theirs = tmp_path / "deep" / "ours", tmp_path / "theirs"
    run = add_attack(make_run(theirs, "a", dataset="../../x", norm="../../y"), first_right(60), suite="../../z")
    (run.path / "sitecustomize.py").touch()
    (tmp_path / "private.txt").write_text("private")
    (run.path / "notes.txt").symlink_to(tmp_path / "private.txt")
    (run.path / "analyses").symlink_to(tmp_path)
    assert {path.parent for path in merge(theirs, ours).boards} == {ours / "leaderboards"}
    assert {path.name for path in (ours / "runs" / "a-0").iterdir()} == {"run.json", "merged.json", "results", "suites"}

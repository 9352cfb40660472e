"""Kills, concurrent runs and full disks lose nothing, and change no number."""

import os
import random
import re
import signal
import sys
import threading
from collections import Counter
from functools import partial
from pathlib import Path

import pytest

from support import cli
from tiny_runs import NUDGED, TINY, boards, finish, start, tiny_rows, tiny_run, verdicts, write

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals and limits")

WORK = ("run", *TINY, "--suite", "two", "--eps", "0.03,0.06")
EVERYTHING = (*WORK, "--defense", "noisy,flicker")


@pytest.fixture(scope="module")
def quiet(tmp_path_factory):
    folder = tmp_path_factory.mktemp("quiet")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ADVBENCH_CACHE", str(folder / "cache"))
        result = cli(*EVERYTHING, "--out", folder)
    assert result.exit_code == 0, result.stderr
    rows = [row for board in boards(folder).values() for row in board]
    assert len(rows) == 8 and all(0 < float(row["worst"]) < float(row["clean"]) for row in rows)
    assert all("odder" in row["flags"] for row in rows)
    return folder


def stop_at(write_number, delay, signal_number):
    """Have this process signalled `delay` seconds after it is about to put its nth piece of new work in place."""
    writes = []

    def see(event, arguments):
        if event == "os.rename" and ("last-epoch" in str(arguments[1]) or not Path(arguments[1]).exists()):
            writes.append(arguments[1])
            if len(writes) == write_number:
                timer = threading.Timer(delay, os.kill, (os.getpid(), signal_number))
                timer.start() if delay else os.kill(os.getpid(), signal_number)

    signal.signal(signal.SIGINT, signal.default_int_handler)
    sys.addaudithook(see)


def leftovers():
    return [path for path in Path().rglob("*") if path.suffix == ".partial" or "last-epoch" in path.name]


def kills_until_done(chance):
    statuses = {signal.SIGKILL: -9, signal.SIGTERM: 143, signal.SIGINT: 130}
    kills = 0
    while True:
        sent = chance.choice([signal.SIGKILL, signal.SIGKILL, signal.SIGTERM, signal.SIGINT])
        stop = partial(stop_at, chance.randint(2, 6), chance.choice([0, chance.uniform(0, 0.004)]), sent)
        status = finish(start(*EVERYTHING, log="log", before=stop))
        if status == 0:
            return kills
        assert status == statuses[sent], Path("log").read_text()[-2000:]
        kills += 1


def test_twenty_kills_end_in_the_board_of_a_quiet_run(quiet, tmp_path, monkeypatch):
    # A faster machine gets more done before each signal, and may need a second run to be killed twenty times.
    chance, kills = random.Random(0), 0
    while kills < 20:
        (folder := tmp_path / f"after-{kills}").mkdir()
        monkeypatch.chdir(folder)
        monkeypatch.setenv("ADVBENCH_CACHE", str(folder / "cache"))
        kills += kills_until_done(chance)
        assert boards() == boards(quiet)
        assert verdicts() == verdicts(quiet)
        assert "Traceback" not in Path("log").read_text()
        assert not [path for path in leftovers() if path.suffix == ".partial"]


@pytest.mark.parametrize("sent", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_training_resumes_from_its_last_epoch(sent):
    arguments = ("run", *NUDGED, "--defense", "noisy")
    assert finish(start(*arguments, log="log", before=partial(stop_at, 5, 0, sent))) != 0
    assert ("The same command carries on" in Path("log").read_text()) == (sent != signal.SIGKILL)
    assert re.findall(r"epoch (\d)/3", cli(*arguments).stderr) == ["3"]
    assert not leftovers()


def test_four_concurrent_writers_lose_no_row_and_train_nothing_twice(quiet):
    orders = ["noisy,flicker", "flicker,noisy", "noisy", "flicker"]
    writers = [start(*WORK, "--defense", names, log=f"log{place}") for place, names in enumerate(orders)]
    assert [finish(writer) for writer in writers] == [0] * 4
    assert boards() == boards(quiet)
    assert verdicts() == verdicts(quiet)
    logs = "".join(path.read_text() for path in Path().glob("log?"))
    assert Counter(re.findall(r"(\w+): epoch", logs)) == {"noisy": 3, "flicker": 3}


def limit_file_size(size):
    import resource

    resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))


def test_a_full_disk_leaves_the_old_board_whole():
    tiny_rows("--defense", "noisy", "--seed", "1,2,3,4")
    before = {path: path.read_bytes() for path in Path("leaderboards").glob("*.csv")}
    # The next row is on record but not yet on the boards, so that they are all that is left to write.
    tiny_rows("--defense", "noisy")
    for path, content in before.items():
        path.write_bytes(content)
    # Room for the log and a suite's record, but not for a board.
    no_room = partial(limit_file_size, min(map(len, before.values())) - 50)
    assert finish(start("run", *NUDGED, "--defense", "noisy", log="log", before=no_room)) == 1
    assert "left as it was. Make room" in Path("log").read_text()
    assert {path: path.read_bytes() for path in before} == before
    assert not leftovers()


FAULTY = """
    import advbench

    class Faulty(advbench.Defense):
        name = "faulty"

        def {method}(self, model, *batch):
            {body}

    @advbench.hookimpl
    def advbench_defenses():
        return [Faulty]
"""


@pytest.mark.parametrize(
    ("method", "body", "status", "message"),
    [
        ("loss", "return 1 / 0", 1, "ZeroDivisionError"),
        ("wrap", "return 1 / 0", 1, "ZeroDivisionError"),
        ("wrap", "return model.head", 2, "shape"),
        ("loss", "return model(batch[0].images).sum() * float('nan')", 1, "NaN"),
    ],
)
def test_one_failing_defense_stops_no_other(method, body, status, message):
    plugin = write("faulty.py", FAULTY.format(method=method, body=body))
    result = tiny_run("--plugin", plugin, "--defense", "faulty,noisy")
    assert result.exit_code == status
    assert re.search(f"Error: faulty failed: .*{message}", result.stderr)
    assert [row["defense"] for row in boards()["blobs_linf_0.06.csv"]] == ["noisy"]

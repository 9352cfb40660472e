"""A real Ray cluster of two workers. It runs in a network namespace of its own, which holds nothing but loopback."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

import pytest

from advbench import InputError
from advbench.runs.cluster.driver import demands
from support import cli
from tiny_runs import PLUGIN, boards, verdicts, write

ALONE = ["unshare", "--user", "--map-root-user", "--net"]
WITH_LOOPBACK = """
import fcntl, socket, struct
SET_FLAGS, UP = 0x8914, 1
fcntl.ioctl(socket.socket(), SET_FLAGS, struct.pack("16sH22x", b"lo", UP))
from advbench.cli import main
main()
"""
HAZARDS = """
    import os
    import signal
    from pathlib import Path

    import advbench
    from tiny_plugin import Stubborn

    def die_once(marker):
        if "HAZARDS" in os.environ and not Path(marker).exists():
            Path(marker).touch()
            os.kill(os.getpid(), signal.SIGKILL)

    class Mortal(Stubborn):
        name = "mortal"
        chunk_size = 8

        def applies(self, target):
            if "HAZARDS" in os.environ:
                # The driver comes here first, so workers get this file from the driver or not at all.
                Path("plugins/tiny_plugin.py").write_text("raise ImportError")
            return True

        def __call__(self, *arguments):
            with Path("attackers").open("a") as file:
                print(os.getpid(), file=file)
            if len(Path("attackers").read_text().split()) >= 3:
                die_once("died-attacking")
            return super().__call__(*arguments)

    @advbench.hookimpl
    def advbench_attacks():
        return [Mortal]

    def see(title, epoch, model):
        if epoch.number == 2:
            die_once("died-training")

    @advbench.hookimpl
    def advbench_observers():
        return [advbench.Observer("mortal", see)]
"""


def can_be_alone():
    return shutil.which("unshare") and subprocess.run([*ALONE, "true"], capture_output=True).returncode == 0


@pytest.mark.skipif(find_spec("ray") is None, reason="ray is not installed")
@pytest.mark.skipif(not can_be_alone(), reason="this system gives no network namespace to keep Ray in")
def test_ray_gives_the_verdicts_of_one_process_though_workers_are_killed(monkeypatch):
    monkeypatch.delitem(sys.modules, "tiny_plugin", raising=False)
    plugins = ["--plugin", write("plugins/tiny_plugin.py", PLUGIN.read_text())]
    plugins += ["--plugin", write("plugins/hazards.py", HAZARDS)]
    words = ["run", *plugins, "--preset", "tiny", "--device", "cpu", "--attack", "mortal,borrowed", "--json"]
    words += ["--defense", "noisy,flicker", "--seed", "0,1"]
    here = cli(*words, "--out", "here")
    assert here.exit_code == 0, here.stderr
    Path("attackers").unlink()

    # Ray's sockets need a short path.
    with tempfile.TemporaryDirectory() as scratch:
        monkeypatch.delenv("RAY_ADDRESS", raising=False)
        environment = os.environ | {
            "HAZARDS": "1",
            "ADVBENCH_CACHE": "ray-cache",
            "RAY_TMPDIR": scratch,
            "HOME": scratch,
        }
        environment |= {"RAY_OVERRIDE_RESOURCES": '{"CPU": 2, "GPU": 0}'}
        command = [*ALONE, sys.executable, "-c", WITH_LOOPBACK, *words, "--out", "there", "--executor", "ray"]
        there = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=400)
        logs = {path.name for path in Path(scratch).glob("ray/session_latest/logs/*")}

    assert there.returncode == 0, there.stderr
    assert "on Ray, with 2 CPUs" in there.stderr
    assert Path("died-training").exists() and Path("died-attacking").exists()
    assert len(set(Path("attackers").read_text().split())) >= 2
    assert list(Path("ray-cache").glob("plugins/*/tiny_plugin.py"))
    assert "raylet.out" in logs and "dashboard.log" not in logs, "Ray's API server asks cloud metadata hosts"
    assert [row["run"] for row in json.loads(there.stdout)] == [row["run"] for row in json.loads(here.stdout)]
    assert verdicts("there") == verdicts("here")
    assert boards("there") == boards("here")


def test_a_task_takes_one_gpu_where_there_are_any():
    assert demands({"CPU": 64, "GPU": 8}, "") == ({"num_cpus": 1, "num_gpus": 1}, 8)
    assert demands({"CPU": 64, "GPU": 8}, "cpu") == demands({"CPU": 64}, "") == ({"num_cpus": 1}, 64)
    with pytest.raises(InputError, match="no GPU"):
        demands({"CPU": 64}, "cuda")

"""Time and peak memory of `advbench run --suite fast` as the number of images grows, and of a cached repeat."""

import argparse
import json
import os
import subprocess
import sys
import time
from tempfile import TemporaryDirectory
from typing import Any

from cases import print_header, print_line


def run(arguments: list[str]) -> tuple[dict[str, Any], float, float]:
    """The first row, the seconds and the peak resident megabytes of one command."""
    start = time.perf_counter()
    command = [sys.executable, "-m", "advbench", "run", *arguments, "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        assert process.stdout is not None
        rows = process.stdout.read()
        usage = os.wait4(process.pid, 0)[2]
    return json.loads(rows)[0], time.perf_counter() - start, usage.ru_maxrss / 1024


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other options go to `advbench run`.")
    parser.add_argument("--counts", default="1,1000,3000,10000")
    options, passed_on = parser.parse_known_args()
    print_header("n", "worst", "passes", "attack seconds", "command seconds", "peak MB", "repeat seconds")
    for count in options.counts.split(","):
        with TemporaryDirectory() as out:
            row, seconds, peak = run(words := [*passed_on, "--n", count, "--out", out])
            repeat = run(words)[1]
        print_line(
            count, row["worst"], row["passes"], row["attack_seconds"], f"{seconds:.1f}", f"{peak:.0f}", f"{repeat:.1f}"
        )

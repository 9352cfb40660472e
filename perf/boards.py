"""Time the boards on many made-up rows: python perf/boards.py [--rows 1000] [--n 10000]"""

import argparse
import tempfile
import time
from pathlib import Path

from advbench.leaderboard import publish
from advbench.leaderboard.boards import update_all_boards
from made_up_runs import add_random_rows


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1000)
    parser.add_argument("--n", type=int, default=10_000, help="test images in each row")
    options = parser.parse_args()

    def timed(what, work):
        began = time.perf_counter()
        work()
        print(f"{what}: {time.perf_counter() - began:.2f} s")

    with tempfile.TemporaryDirectory() as folder:
        out = Path(folder)
        add_random_rows(out, range(options.rows), options.n)
        timed(
            f"Derive {options.rows:,} rows of {options.n:,} images from their records", lambda: update_all_boards(out)
        )
        add_random_rows(out, [options.rows], options.n)
        timed("Add one row", lambda: update_all_boards(out))
        timed("Publish the tables", lambda: publish(out=out, formats=["markdown", "latex", "robustbench"]))
        timed("Publish everything", lambda: publish(out=out))


if __name__ == "__main__":
    main()

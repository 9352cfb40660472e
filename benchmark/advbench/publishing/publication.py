"""`publish`: write boards out as tables and a site, into a folder that then holds nothing stale."""

import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from advbench.base.errors import InputError, require, unknown
from advbench.base.storage import read_record, write_record
from advbench.evidence.archive import pack
from advbench.leaderboard.board_file import board_text, read_board
from advbench.leaderboard.boards import board_files
from advbench.leaderboard.lookup import Families
from advbench.publishing.formats import latex, markdown, robustbench
from advbench.publishing.standings import Board, boards_of
from advbench.results.run_files import file_name_of
from advbench.results.run_folder import RunFolder
from advbench.results.run_records import checked_record
from advbench.results.schema import OVERALL, Row

FORMATS = ("site", "markdown", "latex", "robustbench")
DEFAULT_TITLE = "Adversarial robustness leaderboard"
MANIFEST = ".advbench-files.json"
_FIRST_FILES = ("index.html", "leaderboard.md", "leaderboard.tex", "robustbench", "evidence")
Content = str | Path | Callable[[Path], None]
"""Text, a file to copy, or a function that writes the file."""


@dataclass(frozen=True)
class Published:
    """`starting_points` are the files and folders to open first."""

    folder: Path
    boards: list[str]
    starting_points: list[Path]


def publish(
    sources: str | Path | Iterable[str | Path] = (),
    to: str | Path | None = None,
    *,
    out: str | Path = ".",
    title: str = DEFAULT_TITLE,
    formats: Sequence[str] = FORMATS,
    examples: int = 6,
    evidence: bool = False,
) -> Published:
    """Publish the boards in `sources` (CSV files or folders; by default `out`) into `to` (by default `out`/site).

    `examples` is the number of adversarial images on a row's page. `evidence` also packs an archive for each row.
    """
    formats = [formats] if isinstance(formats, str) else formats
    for name in set(formats).difference(FORMATS):
        raise unknown("format", name, FORMATS)
    require(examples >= 0, f"The number of examples cannot be {examples}.")
    named = [sources] if isinstance(sources, str | Path) else list(sources)
    paths = [path for source in named or [out] for path in _board_paths(Path(source).expanduser())]
    homes = list(dict.fromkeys([*(path.resolve().parent.parent for path in paths), Path(out).resolve()]))
    rows = [row for path in paths for row in read_board(path)]
    boards = boards_of(row for row in rows if not _is_withdrawn(row, homes))
    require(bool(boards), f"There is no row to publish in {', '.join(map(str, paths))}. Add one with `advbench run`.")
    runs = _runs_at_hand(boards, homes)
    files = _table_files(title, boards, formats)
    packed = dict(_evidence(boards, runs)) if evidence else {}
    files += [(f"evidence/{name}.zip", write) for name, write in packed.items()]
    if "site" in formats:
        from advbench.publishing.site.pages import Site

        downloads = {"CSV": "csv", "Markdown": "md", "LaTeX": "tex"}
        offered = {name: suffix for name, suffix in downloads.items() if name.lower() in ("csv", *formats)}
        site = Site(title, boards, runs, examples=examples, packed=packed, formats=offered, withdrawn=_withdrawn(homes))
        files += site.files()
    folder = Path(out) / "site" if to is None else Path(to).expanduser()
    _replace_contents(folder, dict(files))
    return Published(
        folder, [board.name for board in boards], [folder / name for name in _FIRST_FILES if (folder / name).exists()]
    )


def _board_paths(source: Path) -> list[Path]:
    if not source.is_dir():
        return [source]
    if found := board_files(source / "leaderboards") or board_files(source):
        return found
    raise InputError(
        f"There is no board in {source / 'leaderboards'}. Make one with `advbench run`, or name the folder that it "
        "wrote to with --out. The folder to publish into is --to."
    )


def _is_withdrawn(row: Row, homes: Sequence[Path]) -> bool:
    return any(RunFolder(home / "runs" / file_name_of(row["run"])).withdrawal_path.exists() for home in homes)


def _runs_at_hand(boards: Sequence[Board], homes: Sequence[Path]) -> dict[str, RunFolder]:
    names = dict.fromkeys(row["run"] for board in boards for row in board.rows)
    folders = (
        RunFolder(home / "runs" / name) for home in reversed(homes) for name in names if name == file_name_of(name)
    )
    return {run.name: run for run in folders if run.record_path.is_file()}


def _withdrawn(homes: Sequence[Path]) -> list[tuple[Mapping[str, Any], str]]:
    """Withdrawals that somebody gave a reason for. A run that a newer one replaced is no news."""
    notices = {path: read_record(path) for home in homes for path in sorted(home.glob("runs/*/withdrawn.json"))}
    explained = {
        path: notice["reason"] for path, notice in notices.items() if notice.get("reason") and "by" not in notice
    }
    return [(checked_record(RunFolder(path.parent)), reason) for path, reason in explained.items()]


def _table_files(title: str, boards: Sequence[Board], formats: Sequence[str]) -> list[tuple[str, Content]]:
    files: list[tuple[str, Content]] = []
    if "site" in formats:
        files += [(f"tables/{board.name}.csv", board_text(board.rows)) for board in boards]
    if "markdown" in formats:
        files += [(f"tables/{board.name}.md", markdown.board_markdown(board)) for board in boards]
        files.append(("leaderboard.md", markdown.document_markdown(title, boards)))
    if "latex" in formats:
        files += [(f"tables/{board.name}.tex", latex.board_latex(board)) for board in boards]
        files.append(("leaderboard.tex", latex.document_latex(title, boards)))
    if "robustbench" in formats:
        entries = (entry for board in boards if board.suite == OVERALL for entry in robustbench.board_entries(board))
        files += [(f"robustbench/{path}", text) for path, text in entries]
    return files


def _evidence(boards: Sequence[Board], runs: Mapping[str, RunFolder]) -> Iterator[tuple[str, Content]]:
    rows: dict[str, list[Row]] = {}
    for row in (row for board in boards for row in board.rows):
        rows.setdefault(row["run"], []).append(row)
    packable = [run for run in runs.values() if (run.path / "images").is_dir()]
    require(bool(packable), "No row has its run folder and adversarial images here, so there is no evidence to pack.")
    families = Families()
    for run in packable:
        yield run.name, partial(pack, families.runs(run), rows[run.name])


def _replace_contents(folder: Path, files: Mapping[str, Content]) -> None:
    """Only files that an earlier `publish` wrote are overwritten or removed. The user's own, such as a CNAME, stay."""
    require(folder.is_dir() or not folder.exists(), f"{folder} is a file. Give --to a folder.")
    ours = set(read_record(folder / MANIFEST)["files"]) if (folder / MANIFEST).exists() else set()
    if theirs := [name for name in files if name not in ours and name != ".nojekyll" and (folder / name).exists()]:
        raise InputError(f"{folder / theirs[0]} is in the way, and advbench did not write it. Give another --to.")
    # Listed first, so that an interrupted publish leaves no file that the next one would take for the user's.
    write_record(folder / MANIFEST, {"files": sorted(ours.union(files))})
    for parent in {(folder / name).parent for name in files}:
        parent.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        if isinstance(content, str):
            (folder / name).write_bytes(content.encode())
        elif isinstance(content, Path):
            shutil.copyfile(content, folder / name)
        else:
            content(folder / name)
    inside = folder.resolve()
    for stale in ((folder / name).resolve() for name in ours.difference(files)):
        if stale.is_relative_to(inside) and stale.is_file():
            stale.unlink()
            for parent in stale.parents:
                if parent == inside or any(parent.iterdir()):
                    break
                parent.rmdir()
    write_record(folder / MANIFEST, {"files": sorted(files)})

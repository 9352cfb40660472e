"""`publish`: write boards out as tables and a site."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from advbench.base.errors import InputError, require, unknown
from advbench.base.storage import read_record
from advbench.evidence.archive import pack
from advbench.leaderboard.board_file import board_text, read_board
from advbench.leaderboard.boards import board_files
from advbench.leaderboard.lookup import Families
from advbench.publishing.boards import Board, boards_of
from advbench.publishing.credits import Credits
from advbench.publishing.folder import Content, replace_contents
from advbench.publishing.formats import latex, markdown, robustbench
from advbench.publishing.paper_tables import chosen_sheets
from advbench.publishing.sheets import Sheet
from advbench.results.run_files import file_name_of
from advbench.results.run_folder import RunFolder
from advbench.results.run_records import checked_record
from advbench.results.schema import OVERALL, Row

FORMATS = ("site", "markdown", "latex", "robustbench")
DEFAULT_TITLE = "Adversarial robustness leaderboard"
_FIRST_FILES = ("index.html", "leaderboard.md", "leaderboard.tex", "robustbench", "evidence")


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
    examples: int | None = None,
    evidence: bool = False,
) -> Published:
    """Publish the boards in `sources` (CSV files or folders; by default `out`) into `to` (by default `out`/site).

    `examples` is the number of adversarial images on a row's page: by default six of a public data set, and none of
    any other. `evidence` also packs an archive for each row.
    """
    formats = [formats] if isinstance(formats, str) else formats
    for name in set(formats).difference(FORMATS):
        raise unknown("format", name, FORMATS)
    require(examples is None or examples >= 0, f"The number of examples cannot be {examples}.")
    named = [sources] if isinstance(sources, str | Path) else list(sources)
    paths = [path for source in named or [out] for path in _board_paths(Path(source).expanduser())]
    homes = list(dict.fromkeys([*(path.resolve().parent.parent for path in paths), Path(out).resolve()]))
    rows = [row for path in paths for row in read_board(path)]
    credits = Credits(homes)
    boards = boards_of((row for row in rows if not _is_withdrawn(row, homes)), credits)
    if not named:
        credits.report_unused([row for board in boards for row in board.rows])
    require(bool(boards), f"There is no row to publish in {', '.join(map(str, paths))}. Add one with `advbench run`.")
    runs = _runs_at_hand(boards, homes)
    folder = Path(out) / "site" if to is None else Path(to).expanduser()
    files = _table_files(title, boards, formats, folder)
    files += _chosen_files([] if named else chosen_sheets(Path(out), boards, runs), formats)
    packed = dict(_evidence(boards, runs)) if evidence else {}
    files += [(f"evidence/{name}.zip", write) for name, write in packed.items()]
    if "site" in formats:
        from advbench.publishing.site.pages import Site

        downloads = {"CSV": "csv", "Markdown": "md", "LaTeX": "tex"}
        offered = {name: suffix for name, suffix in downloads.items() if name.lower() in ("csv", *formats)}
        site = Site(title, boards, runs, examples=examples, packed=packed, formats=offered, withdrawn=_withdrawn(homes))
        files += site.files()
    replace_contents(folder, dict(files), lambda name: _format_of(name) in formats)
    return Published(
        folder, [board.name for board in boards], [folder / name for name in _FIRST_FILES if (folder / name).exists()]
    )


def _format_of(name: str) -> str:
    if name.startswith("robustbench/"):
        return "robustbench"
    return {".md": "markdown", ".tex": "latex"}.get(Path(name).suffix, "site")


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
    return not all(RunFolder(home / "runs" / file_name_of(row["run"])).is_listed for home in homes)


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


def _table_files(
    title: str, boards: Sequence[Board], formats: Sequence[str], folder: Path
) -> list[tuple[str, Content]]:
    files: list[tuple[str, Content]] = []
    if "site" in formats:
        files += [(f"tables/{board.name}.csv", board_text(board.rows)) for board in boards]
    if "markdown" in formats:
        texts = {f"tables/{board.name}.md": markdown.board_markdown(board) for board in boards}
        files += [*texts.items(), ("leaderboard.md", markdown.document_markdown(title, list(texts.values())))]
    if "latex" in formats:
        texts = {f"tables/{board.name}.tex": latex.board_latex(board) for board in boards}
        files += [*texts.items(), ("leaderboard.tex", latex.document_latex(title, list(texts.values())))]
    if "robustbench" in formats:
        overall = (board for board in boards if board.suite == OVERALL)
        entries = (entry for board in overall for entry in robustbench.board_entries(board, folder / "robustbench"))
        files += [(f"robustbench/{path}", text) for path, text in entries]
    return files


def _chosen_files(sheets: Sequence[Sheet], formats: Sequence[str]) -> list[tuple[str, Content]]:
    writers = {"latex": ("tex", latex.sheet_latex), "markdown": ("md", markdown.sheet_markdown)}
    wanted = [writer for name, writer in writers.items() if name in formats]
    return [(f"tables/{sheet.label}.{suffix}", write(sheet) + "\n") for sheet in sheets for suffix, write in wanted]


def _evidence(boards: Sequence[Board], runs: Mapping[str, RunFolder]) -> Iterator[tuple[str, Content]]:
    rows: dict[str, list[Row]] = {}
    for row in (row for board in boards for row in board.rows):
        rows.setdefault(row["run"], []).append(row)
    packable = [run for run in runs.values() if (run.path / "images").is_dir()]
    require(bool(packable), "No row has its run folder and adversarial images here, so there is no evidence to pack.")
    families = Families()
    for run in packable:
        yield run.name, partial(pack, families.runs(run), rows[run.name])

"""`merge`: bring other people's runs into one output folder, and rebuild its boards."""

import filecmp
import shutil
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from advbench.base.errors import InputError
from advbench.base.progress import say
from advbench.base.storage import replacing, write_record
from advbench.evidence.archive import is_archive, unpacked
from advbench.leaderboard.boards import update_all_boards
from advbench.leaderboard.rows import rows_of_run
from advbench.results.run_files import checksum, data_files, file_name_of
from advbench.results.run_folder import CLEAN, IDENTIFYING_FIELDS, RunFolder, keep_images_out_of_git, now
from advbench.results.run_records import RunRecords, checked_record

_SAME_RUN = (*IDENTIFYING_FIELDS, "model_key", "weights", "images")


@dataclass
class Merged:
    """The names of the runs that were new, that gained files, and that were here already; and the boards."""

    added: list[str] = field(default_factory=list)
    extended: list[str] = field(default_factory=list)
    unchanged: list[str] = field(default_factory=list)
    boards: list[Path] = field(default_factory=list)


def merge(sources: str | Path | Iterable[str | Path] = (), out: str | Path = ".") -> Merged:
    """Copy the runs in `sources` (output folders, run folders or evidence archives) into `out`.

    No file in `out`/runs is overwritten, and nothing is copied unless every source can be read. Scores are taken as
    they stand: `verify` checks them.
    """
    out, merged = Path(out), Merged()
    with ExitStack() as stack:
        runs = []
        for source in (Path(each).expanduser() for each in ([sources] if isinstance(sources, str | Path) else sources)):
            runs += runs_in(stack.enter_context(unpacked(source)) if is_archive(source) else source)
        _check(runs, out)
        if runs:
            keep_images_out_of_git(out)
        for run in runs:
            own = RunFolder(out / "runs" / run.name)
            with own.locked("run"):
                known = own.record_path.exists()
                if not known:
                    # The mark keeps a later run of the same name here from superseding somebody else's.
                    write_record(own.merge_path, {"created": now(), "counts": run.counts and not run.is_listed})
                copied = _copy(run, own, known)
            (merged.added if not known else merged.extended if copied else merged.unchanged).append(run.name)
    merged.boards = update_all_boards(out)
    _report_other_code([run for run in runs if run.name in merged.added], out)
    if not (runs or merged.boards):
        raise InputError(f"{out / 'runs'} has no rows. Name the folders or archives to merge.")
    return merged


def _report_other_code(added: Sequence[RunFolder], out: Path) -> None:
    """Only a run can tell whether two codes are one model, since merging loads none."""

    def name_of(run: RunFolder) -> tuple[Any, ...]:
        return tuple(run.record.get(field) for field in ("weights", "defense", "options"))

    keys: dict[tuple[Any, ...], set[str]] = {}
    for run in filter(lambda each: each.is_listed, RunFolder.all_in(out) if added else ()):
        keys.setdefault(name_of(run), set()).add(run.shared_model_key)
    for name in sorted({run.record["defense"] for run in added if len(keys.get(name_of(run), ())) > 1}):
        say(f"{name} is here twice, with the same weights and other code. To share their breaks, run it once more.")


def runs_in(source: Path) -> list[RunFolder]:
    source = source.resolve()
    if (source / "run.json").is_file():
        return [RunFolder(source)]
    if found := RunFolder.all_in(source) or [RunFolder(path.parent) for path in sorted(source.glob("*/run.json"))]:
        return found
    raise InputError(f"There is no run in {source}. Give a folder that `advbench run` wrote, or an evidence archive.")


def _check(runs: Sequence[RunFolder], out: Path) -> None:
    first = {run.name: run for run in reversed(runs)} | {run.name: run for run in RunFolder.all_in(out)}
    for run in runs:
        if run.name != file_name_of(run.name):
            raise InputError(f"{run.path} needs a name of letters, digits and dashes, like the one that it was given.")
        records = [run.record_path, *run.path.glob("results/[!.]*.json"), *run.path.glob("suites/[!.]*.json")]
        if odd := set(records).difference(data_files(run.path)):
            raise InputError(f"{min(odd)} is behind a link or oddly named. Give a folder with the records themselves.")
        rows_of_run(own := RunRecords.of(run), [own])
        other = first[run.name]
        if differing := [name for name in _SAME_RUN if run.record.get(name) != checked_record(other).get(name)]:
            raise InputError(
                f"{run.path} and {other.path} have the same name but differ in {', '.join(differing)}. "
                "One was renamed or edited. Nothing was merged."
            )


def _copy(run: RunFolder, own: RunFolder, known: bool) -> int:
    """Images go first and run.json last, so a record never names something that is not there yet."""
    renamed = dict(_rival_results(run, own)) if known else {}
    order = {"results": 1, "suites": 2, "withdrawn.json": 3, "run.json": 4}
    copied = 0
    for file in sorted(data_files(run.path), key=lambda file: order.get(file.relative_to(run.path).parts[0], 0)):
        relative = file.relative_to(run.path)
        if relative.parent == Path("results") and relative.stem in renamed:
            relative = relative.with_stem(renamed[relative.stem])
        elif relative.parent.parent == Path("images") and relative.parent.name in renamed:
            relative = Path("images", renamed[relative.parent.name], relative.name)
        # Somebody else's withdrawal must not take down a row that is listed here.
        if not (own.path / relative).exists() and not (known and file.name in ("withdrawn.json", "merged.json")):
            with replacing(own.path / relative) as scratch:
                shutil.copyfile(file, scratch)
            copied += 1
    return copied


def _rival_results(run: RunFolder, own: RunFolder) -> Iterable[tuple[str, str]]:
    """The same attack can find other images on another machine. Both results are kept, so that no break is lost."""
    for path in (run.path / "results").glob("[!.]*.json"):
        ours = own.result_path(path.stem)
        unfinished = not ours.exists() and own.chunk_paths(path.stem)
        if path.stem != CLEAN and (unfinished or (ours.exists() and not filecmp.cmp(path, ours, shallow=False))):
            yield path.stem, f"{path.stem}-{checksum(path)[:8]}"

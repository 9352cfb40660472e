"""From a board's rows to what a reader sees: seeds summarised, like ranked with like, and ties shown."""

import re
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from statistics import fmean, stdev
from typing import NamedTuple

from advbench.base.errors import InputError
from advbench.base.numbers import format_eps
from advbench.leaderboard.boards import board_of
from advbench.leaderboard.versions import mark_versions
from advbench.publishing.credits import Credit, Credits
from advbench.results.flags import meaning
from advbench.results.schema import (
    DISPUTE,
    ON_RECORD,
    OVERALL,
    UNRELIABLE,
    Row,
    attack_columns,
    attacks_met,
    grouped,
    method_of,
    without_folders,
)
from advbench.results.statistics import interval_over_seeds, places


def threat_of(row: Row) -> str:
    """The names of Lp norms are written as in print."""
    norm = re.sub(r"\bl(inf|\d+)\b", lambda found: f"L{found[1].replace('inf', '∞')}", row["norm"])
    return f"{norm}, ε = {format_eps(row['eps'])}"


class Figure(NamedTuple):
    """A mean over seeds, with their standard deviation if there are several."""

    mean: float
    spread: float | None
    is_bound: bool = False


@dataclass
class Entry:
    """One line of a table: the seeds of one defense with the same options, network and recipe."""

    rows: list[Row]
    apart: str = ""
    """What tells it from another entry of the same description."""
    credit: Credit = field(default_factory=Credit)
    best_place: int = 1
    worst_place: int = 1
    _figures: dict[str, Figure | None] = field(default_factory=dict)

    @property
    def first(self) -> Row:
        return self.rows[0]

    @property
    def name(self) -> str:
        named = [self.credit.title] if self.credit.title else [self.first["defense"], self.first["options"]]
        return " ".join(filter(None, [*named, self.apart]))

    @property
    def is_ranked(self) -> bool:
        return UNRELIABLE not in self.flags

    @property
    def rank(self) -> str:
        if not self.is_ranked:
            return "–"
        return str(self.best_place) if self.best_place == self.worst_place else f"{self.best_place}–{self.worst_place}"

    def figure(self, column: str) -> Figure | None:
        """None unless every seed has a value: a mean over some of them could not be set beside the other columns."""
        if column not in self._figures:
            values = [row[column] for row in self.rows if row.get(column) is not None]
            is_bound = column == "worst" and not self.is_ranked
            spread = stdev(values) if len(values) > 1 else None
            self._figures[column] = Figure(fmean(values), spread, is_bound) if len(values) == len(self.rows) else None
        return self._figures[column]

    def mean(self, column: str) -> float:
        return fmean(row[column] for row in self.rows)

    @cached_property
    def interval(self) -> tuple[float, float]:
        low, high = interval_over_seeds([row["worst"] / 100 for row in self.rows], self.first["n"])
        return 100 * low, 100 * high

    @cached_property
    def flags(self) -> list[str]:
        flags = {flag for row in self.rows for flag in row["flags"].split()}
        return sorted(flags | ({"disputed"} if any(row.get(DISPUTE) is not None for row in self.rows) else set()))


class Table:
    """Entries that can be ranked together: the same images, threat and suite."""

    def __init__(self, rows: Sequence[Row], mark_images: bool) -> None:
        self.entries = sorted(
            _entries(rows), key=lambda e: (not e.is_ranked, -e.mean("worst"), -e.mean("clean"), e.name)
        )
        self.ranked = [entry for entry in self.entries if entry.is_ranked]
        lows, highs = ([entry.interval[side] for entry in self.ranked] for side in (0, 1))
        for entry, place in zip(self.ranked, places([e.mean("worst") for e in self.ranked], lows, highs), strict=True):
            entry.best_place, entry.worst_place = place
        self.attacks = sorted(name for name in attack_columns(rows) if any(e.figure(name) for e in self.entries))
        self.columns = ["clean", *self.attacks, "worst"]
        self.digits = 2 if rows[0]["n"] > 1000 else 1
        self.has_seeds = any(len(entry.rows) > 1 for entry in self.entries)
        self.caption = f"{rows[0]['n']:,} test images" + (f" (set {rows[0]['images'][:8]})" if mark_images else "")
        self.flags = {flag: meaning(flag) for flag in sorted({flag for entry in self.entries for flag in entry.flags})}
        self.attacked_alike = len({frozenset(attacks_met(row)) for row in rows}) == 1

    def number(self, value: float) -> str:
        return f"{value:.{self.digits}f}"

    def text(self, figure: Figure | None) -> str:
        if figure is None:
            return "–"
        return (
            "≤ " * figure.is_bound
            + self.number(figure.mean)
            + ("" if figure.spread is None else f" ± {self.number(figure.spread)}")
        )

    def interval_text(self, entry: Entry) -> str:
        low, high = entry.interval
        return "–".join(map(self.number, (low if entry.is_ranked else 0, high)))

    @cached_property
    def _podiums(self) -> dict[str, list[str]]:
        def best_two(column: str) -> list[str]:
            shown = {self.number(figure.mean) for entry in self.ranked if (figure := entry.figure(column))}
            return sorted(shown, key=float, reverse=True)[:2]

        return {column: best_two(column) for column in self.columns}

    def podium(self, entry: Entry, column: str) -> int:
        """1 for the highest figure of a column as printed, 2 for the next, and otherwise 0."""
        figure, podium = entry.figure(column), self._podiums[column]
        shown = self.number(figure.mean) if figure and entry.is_ranked and len(self.ranked) > 1 else ""
        return podium.index(shown) + 1 if shown in podium else 0

    @property
    def notes(self) -> list[str]:
        notes = ["Accuracy in %. Worst takes, for each image, the attack that did best on it."]
        if any(entry.best_place != entry.worst_place for entry in self.entries):
            notes.append("A rank such as 1–3 is a tie: the differences within it are no larger than the noise.")
        if self.has_seeds:
            notes.append("Several seeds are shown as mean ± standard deviation.")
        if ON_RECORD in self.attacks:
            notes.append(f"The column {ON_RECORD} has breaks that other attacks on the same weights found.")
        if not self.attacked_alike:
            notes.append("Not every row met every attack, and more attacks can only lower the worst case.")
        return notes


def _entries(rows: Sequence[Row]) -> list[Entry]:
    def description(row: Row) -> Hashable:
        return *(row[name] for name in ("defense", "options", "arch", "recipe", "parameters")), _attacks(row)

    entries = []
    for group in grouped(sorted(rows, key=lambda row: (row["seed"], row["run"])), description):
        methods = grouped(group, method_of)
        for seeds in methods:
            if len({row["seed"] for row in seeds}) < len(seeds):
                # A seed that comes twice means different models under one name. They have no mean.
                entries += [Entry([row], f"({row['run'][-12:]})") for row in seeds]
            else:
                entries.append(Entry(seeds, f"({seeds[0]['run'][-12:]})" if len(methods) > 1 else ""))
    return entries


def _attacks(row: Row) -> frozenset[str]:
    """On the custom board, one run has a row for each list of attacks that it was given."""
    return frozenset(() if row["suite"] == OVERALL else attacks_met(row))


class Board:
    def __init__(self, rows: Sequence[Row], credits: Credits) -> None:
        self.rows, first = _marked(rows), rows[0]
        self.name, self.suite, self.dataset = board_of(first), first["suite"], first["dataset"]
        self.setting = f"{self.dataset}, {threat_of(first)}"
        self.kind = "overall" if self.suite == OVERALL else self.suite
        self.title = f"{self.setting}: {self.kind}" + ("" if self.suite == OVERALL else " suite")
        alike = grouped(self.rows, lambda row: (row["n"], row["images"]))
        alike.sort(key=lambda group: (-group[0]["n"], -len(group), group[0]["images"]))
        sizes = Counter(group[0]["n"] for group in alike)
        self.tables = [Table(group, mark_images=sizes[group[0]["n"]] > 1) for group in alike]
        for entry in (entry for table in self.tables for entry in table.entries):
            entry.credit = credits.of(entry.first | {"options": without_folders(entry.first["options"])})
        # Only now, since two folders' files of one name are different models.
        for row in self.rows:
            row.update({name: without_folders(row[name]) for name in ("options", "recipe", "attack_options")})


def _marked(rows: Sequence[Row]) -> list[Row]:
    """Rows pasted together from several files have not been checked against each other's versions of the attacks."""
    unflagged = (row for row in rows if not re.search(r"(other-version|mixed-versions):", row["flags"]))
    return mark_versions(rows, {pair: "preferred" for row in unflagged for pair in row["versions"].split(";")})


def _prominence(rows: Sequence[Row]) -> tuple[bool, int, int, float, str]:
    """In a sweep every radius has as many rows, and the one that the models were trained for goes first."""
    trained_elsewhere = sum("train_eps=" in row["recipe"] for row in rows)
    return rows[0]["suite"] != OVERALL, -len(rows), trained_elsewhere, -rows[0]["eps"], board_of(rows[0])


def boards_of(rows: Iterable[Row], credits: Credits) -> list[Board]:
    """Overall boards come first, and among them the one with the most rows."""
    copies = grouped(rows, lambda row: (board_of(row), row["run"], row["defense"], row["options"], _attacks(row)))
    for first, *others in copies:
        if any(abs(other["worst"] - first["worst"]) > 0.006 for other in others):
            raise InputError(
                f"{first['run']} is on the board {board_of(first)} twice, with different figures. "
                "Leave out the older copy of the file or of the row."
            )
    alike = grouped((copy[0] for copy in copies), lambda row: (row["dataset"], row["norm"], row["eps"], row["suite"]))
    alike.sort(key=_prominence)
    boards, taken = [Board(group, credits) for group in alike], Counter[str]()
    for board in boards:
        taken[board.name.lower()] += 1
        board.name += f"-{count}" if (count := taken[board.name.lower()]) > 1 else ""
    return boards

"""From a board's rows to what a reader sees: seeds summarised, like ranked with like, and ties shown."""

import re
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from math import inf
from statistics import fmean, stdev
from typing import NamedTuple

from advbench.base.numbers import ANY_RADIUS, format_eps
from advbench.publishing.credits import Credit
from advbench.results.flags import meaning
from advbench.results.schema import (
    DISPUTE,
    MEDIAN,
    ON_RECORD,
    OVERALL,
    UNRELIABLE,
    Row,
    attack_columns,
    attacks_met,
    grouped,
    headline_of,
    method_of,
)
from advbench.results.statistics import interval_over_seeds, places

OVERALL_WORST = "overall"
"""Beside a suite's figures, the worst case over every attack on record."""
OF_THE_MODEL = ("masked-gradients", "nan-gradients", UNRELIABLE)
LOWER_IS_BETTER = ("mce", "refused")
_EXPLANATIONS = {
    "worst": "Accuracy in %. Worst takes, for each image, the attack that did best on it.",
    "mean": "Accuracy in %. Mean is over every corruption and severity.",
    MEDIAN: "Clean is accuracy in %. The median is over each image's smallest break, which is 0 if it is wrong anyway.",
}
_HEADINGS = {
    **{name: name.replace("_", " ").capitalize() for name in ("clean", "worst", "mean", "refused", "worst_class")},
    MEDIAN: "Median radius",
    "mce": "mCE",
    "interval": "95% interval",
    ON_RECORD: "Other attacks",
    DISPUTE: "Dispute",
    OVERALL_WORST: "Overall",
}


def threat_of(row: Row) -> str:
    """The names of Lp norms are written as in print."""
    norm = re.sub(r"\bl(inf|\d+)\b", lambda found: f"L{found[1].replace('inf', '∞')}", row["norm"])
    return norm if row["eps"] == ANY_RADIUS else f"{norm}, ε = {format_eps(row['eps'])}"


def heading(column: str) -> str:
    return _HEADINGS.get(column, column)


class Figure(NamedTuple):
    """A mean over seeds, with their standard deviation if there are several."""

    mean: float
    spread: float | None
    is_bound: bool = False


class Cell(NamedTuple):
    """`place` is 1 for the best figure of its column, 2 for the next, and otherwise 0."""

    text: str
    place: int = 0


@dataclass
class Entry:
    """One line of a table: the seeds of one defense with the same options, network and recipe."""

    rows: list[Row]
    apart: str = ""
    """What tells it from another entry of the same description."""
    credit: Credit = field(default_factory=Credit)
    overall: list[Row] = field(default_factory=list)
    """On a suite's board, the same runs' rows of the overall one."""
    supplied: dict[str, list[float]] = field(default_factory=dict)
    """Columns that no row has, with a value for each seed."""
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
    def headline(self) -> str:
        return headline_of(self.first)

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
            values = values or self.supplied.get(column, [])
            is_bound = column in (self.headline, OVERALL_WORST) and not self.is_ranked
            spread = stdev(values) if len(values) > 1 else None
            self._figures[column] = Figure(fmean(values), spread, is_bound) if len(values) == len(self.rows) else None
        return self._figures[column]

    def mean(self, column: str) -> float:
        return fmean(row[column] or 0 for row in self.rows)

    @cached_property
    def interval(self) -> tuple[float, float]:
        if self.headline == MEDIAN:
            return min(row["median_low"] or 0 for row in self.rows), max(row["median_high"] or inf for row in self.rows)
        low, high = interval_over_seeds([row["worst"] / 100 for row in self.rows], self.first["n"])
        return 100 * low, 100 * high

    @cached_property
    def flags(self) -> list[str]:
        flags = {flag for row in self.rows for flag in row["flags"].split()}
        # What a stronger search found out about the model is true of it on any board.
        flags |= {flag for row in self.overall for flag in row["flags"].split() if flag in OF_THE_MODEL}
        return sorted(flags | ({"disputed"} if any(row.get(DISPUTE) is not None for row in self.rows) else set()))


class Table:
    """Entries that can be ranked together: the same images, threat and suite."""

    def __init__(self, rows: Sequence[Row], mark_images: bool, overall: Mapping[str, Row]) -> None:
        self.headline, entries = headline_of(rows[0]), _entries(rows)
        for entry in entries:
            entry.overall = [overall[row["run"]] for row in entry.rows if row["run"] in overall]
            entry.supplied[OVERALL_WORST] = [row["worst"] for row in entry.overall]
        self.entries = sorted(
            entries, key=lambda e: (not e.is_ranked, -e.mean(self.headline), -e.mean("clean"), e.name)
        )
        self.ranked = [entry for entry in self.entries if entry.is_ranked]
        lows, highs = ([entry.interval[side] for entry in self.ranked] for side in (0, 1))
        for entry, place in zip(
            self.ranked, places([e.mean(self.headline) for e in self.ranked], lows, highs), strict=True
        ):
            entry.best_place, entry.worst_place = place
        self.attacks = sorted(name for name in attack_columns(rows) if any(e.figure(name) for e in entries))
        if self.headline == MEDIAN or (len(self.attacks) == 1 and self._repeats_worst(self.attacks[0])):
            self.attacks = []
        self.others = [name for name in ("refused", "mce") if any(e.figure(name) for e in entries)]
        self.others += [OVERALL_WORST] * (any(e.overall for e in entries) and not self._repeats_worst(OVERALL_WORST))
        self.columns = ["clean", *self.attacks, *self.others, self.headline]
        self._podiums: dict[str, list[str]] = {}
        self.digits = 2 if rows[0]["n"] > 1000 else 1
        self.has_seeds = any(len(entry.rows) > 1 for entry in self.entries)
        self.caption = f"{rows[0]['n']:,} test images" + (f" (set {rows[0]['images'][:8]})" if mark_images else "")
        self.flags = {flag: meaning(flag) for flag in sorted({flag for entry in self.entries for flag in entry.flags})}
        self.attacked_alike = len({frozenset(attacks_met(row)) for row in rows}) == 1

    def _repeats_worst(self, column: str) -> bool:
        return all((figure := e.figure(column)) is None or figure.mean == e.mean("worst") for e in self.entries)

    def number(self, value: float, column: str = "") -> str:
        return f"{value:.4g}" if column == MEDIAN else f"{value:.{self.digits}f}"

    def text(self, entry: Entry, column: str) -> str:
        if (figure := entry.figure(column)) is None:
            return "–"
        spread = "" if figure.spread is None else f" ± {self.number(figure.spread, column)}"
        return "≤ " * figure.is_bound + self.number(figure.mean, column) + spread

    def interval_text(self, entry: Entry) -> str:
        low, high = entry.interval
        return "–".join(self.number(end, self.headline) for end in (low if entry.is_ranked else 0, high))

    def cell(self, entry: Entry, column: str, among: Sequence[Entry] | None = None) -> Cell:
        """Its place is by the figures as printed, among this table's entries or those given."""

        def shown(each: Entry) -> str:
            return self.number(figure.mean, column) if each.is_ranked and (figure := each.figure(column)) else ""

        if among is not None or column not in self._podiums:
            figures = [text for each in (self.entries if among is None else among) if (text := shown(each))]
            podium = sorted(set(figures), key=float, reverse=column not in LOWER_IS_BETTER)[:2] * (len(self.ranked) > 1)
            self._podiums.update({column: podium} if among is None else {})
        else:
            podium = self._podiums[column]
        return Cell(self.text(entry, column), podium.index(shown(entry)) + 1 if shown(entry) in podium else 0)

    @property
    def verdict(self) -> str:
        """Who leads, and whether that is a tie."""
        if not self.ranked:
            return "No row can be ranked."
        first, tied = self.ranked[0], sum(entry.best_place == 1 for entry in self.ranked) - 1
        figure = self.text(first, self.headline) + ("" if self.headline == MEDIAN else "%")
        if len(self.ranked) == 1:
            return f"{first.name} has {figure}, and is the only ranked row."
        if tied:
            others = f"{tied} other rows" if tied > 1 else "one other row"
            return f"{first.name} is highest, with {figure}, but that is a tie: {others} could be first too."
        return f"{first.name} leads with {figure}, by more than the noise."

    @property
    def notes(self) -> list[str]:
        notes = [_EXPLANATIONS[self.headline]]
        if any(entry.best_place != entry.worst_place for entry in self.entries):
            notes.append("A rank such as 1–3 is a tie: the differences within it are no larger than the noise.")
        if self.has_seeds:
            notes.append("Several seeds are shown as mean ± standard deviation.")
        if ON_RECORD in self.attacks:
            notes.append("Other attacks are those of other runs on the same weights.")
        if OVERALL_WORST in self.others:
            notes.append("Overall is the worst case over every attack on record, and is the figure to cite.")
        if not self.attacked_alike:
            notes.append("Not every row met every attack, and more attacks can only lower the worst case.")
        return notes


def _entries(rows: Sequence[Row]) -> list[Entry]:
    def description(row: Row) -> Hashable:
        return *(row[name] for name in ("defense", "options", "arch", "recipe", "parameters")), attacks_asked(row)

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


def attacks_asked(row: Row) -> frozenset[str]:
    """On the custom board, one run has a row for each list of attacks that it was given."""
    return frozenset(() if row["suite"] == OVERALL else attacks_met(row))

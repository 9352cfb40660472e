"""Take one attack over a whole test set, by chunks. `run` keeps them on disk, and `evaluate` in memory."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

from advbench.base.errors import require
from advbench.base.progress import tracking
from advbench.data.image_set import ImageSet
from advbench.evaluation.attack import Attack, Search
from advbench.evaluation.chunks import Outcome, chunks_of, worst_of
from advbench.evaluation.evaluator import Evaluator
from advbench.evaluation.target import Target
from advbench.threats.threat import Threat

Rounds = Mapping[range, int]
"""Chunks to attack, each with the number of rounds that it has had. Attacking them twice is harmless."""


class Store(Protocol):
    def rounds(self, rows: range) -> list[frozenset[str]]:
        """The flags that each finished round on a chunk ended with."""

    def read(self, rows: range) -> Outcome | None: ...

    def write(self, rows: range, outcome: Outcome, earlier: Sequence[frozenset[str]]) -> None: ...


def sweep(
    attack: Attack,
    test_set: ImageSet,
    rounds_of: Callable[[range], list[frozenset[str]]],
    work: Callable[[frozenset[str], Rounds], None],
) -> list[range]:
    """Have `work(flags, rounds)` fill a store, and return the chunks. This calls no model, so a cluster may work.

    What an escalating attack finds in one chunk is true of the model, so chunks that lacked it are attacked again.
    """
    chunks, done = chunks_of(test_set, attack.chunk_size), Counter[range]()
    found: dict[range, frozenset[str]] = {}

    def solve(wanted: Sequence[range]) -> None:
        # Stored rounds are replayed one by one, so a resumed sweep takes the very path of an unbroken one.
        if missing := {rows: done[rows] for rows in wanted if len(rounds_of(rows)) <= done[rows]}:
            work(frozenset().union(*found.values()), missing)
        for rows in wanted:
            require(len(rounds := rounds_of(rows)) > done[rows], "A finished chunk is missing. Run this again.")
            found[rows] = rounds[done[rows]]
        done.update(wanted)

    for wanted in (chunks[:1], chunks[1:]) if attack.escalates else (chunks,):
        solve(wanted)
    while attack.escalates and len(set(found.values())) > 1:
        everything = frozenset().union(*found.values())
        solve([rows for rows in chunks if found[rows] != everything])
    return chunks


@dataclass(frozen=True)
class ChunkAttack:
    """The work of a sweep. `smaller` holds the same attack's images at a smaller radius, to start from.

    Under a union, `members` hold the same attack's finished results, of which each image gets its worst.
    """

    title: str
    evaluator: Evaluator
    search: Search
    threat: Threat
    surrogate: Target | None
    store: Store
    smaller: Store | None = None
    members: Sequence[Store] = ()

    def __call__(self, flags: frozenset[str], rounds: Rounds) -> None:
        count = len(self.evaluator.test_set)
        with tracking(self.title) as show:
            for rows, number in rounds.items():

                def progress(fraction: float, rows: range = rows) -> None:
                    show((rows.start + fraction * len(rows)) / count)

                if len(earlier := self.store.rounds(rows)) == number:
                    progress(0)
                    self.store.write(rows, self._attack(rows, flags, progress), earlier)

    def _attack(self, rows: range, flags: frozenset[str], progress: Callable[[float], None]) -> Outcome:
        if self.members:
            return worst_of([*filter(None, (each.read(rows) for each in self.members))])
        before = self.store.read(rows)
        start = before or (self.smaller and self.smaller.read(rows))
        after = self.evaluator.attack(
            self.search,
            self.threat,
            rows,
            flags=flags | before.flags if before else flags,
            earlier=start.verdicts.images if start else None,
            surrogate=self.surrogate,
            progress=progress,
        )
        if before is None:
            return after
        found_by = before.found_by | after.found_by
        return replace(
            after, passes=before.passes + after.passes, seconds=before.seconds + after.seconds, found_by=found_by
        )

"""Boards as GitHub-flavoured Markdown."""

import html
import re
from collections.abc import Sequence
from urllib.parse import quote

from advbench.publishing.standings import Board, Entry, Table
from advbench.results.schema import on_one_line

# An underscore between letters is never emphasis, and leaving it alone keeps `pgd_at` readable in the source.
_MARKUP = re.compile(r"[\\`*\[\]|~$#@]|(?<![^\W_])_|_(?![^\W_])|:(?=\S)|(?<=www)\.")


def escaped(text: str) -> str:
    return html.escape(_MARKUP.sub(r"\\\g<0>", on_one_line(text)), quote=False)


def _line(cells: Sequence[str]) -> str:
    return f"| {' | '.join(cells)} |"


def _score(table: Table, entry: Entry, column: str) -> str:
    text = table.text(entry.figure(column))
    return f"**{text}**" if table.podium(entry, column) == 1 else text


def _table(table: Table) -> list[str]:
    seeds = ["Seeds"] if table.has_seeds else []
    numeric = [*seeds, "Clean", *map(escaped, table.attacks), "Worst", "95% interval"]
    lines = [
        _line(["Rank", "Defense", "Network", "Recipe", *numeric, "Flags"]),
        _line(["---:", ":---", ":---", ":---", *["---:"] * len(numeric), ":---"]),
    ]
    for entry in table.entries:
        link = quote(entry.credit.link, safe=":/?#&=%+@,;~")
        name = f"[{escaped(entry.name)}]({link})" if link else escaped(entry.name)
        words = [name, *map(escaped, [entry.first["arch"], entry.first["recipe"]])]
        numbers = [*(str(len(entry.rows)) for _ in seeds), *(_score(table, entry, name) for name in table.columns)]
        lines.append(_line([entry.rank, *words, *numbers, table.interval_text(entry), escaped(", ".join(entry.flags))]))
    flags = [f"- {escaped(f'Flag {flag}: {meaning}')}" for flag, meaning in table.flags.items()]
    return [*lines, "", " ".join(table.notes), *([""] if flags else []), *flags]


def board_markdown(board: Board) -> str:
    blocks = [[f"## {escaped(board.title)}, {escaped(table.caption)}", "", *_table(table)] for table in board.tables]
    return "\n\n".join("\n".join(block) for block in blocks) + "\n"


def document_markdown(title: str, boards: Sequence[Board]) -> str:
    return "\n".join([f"# {escaped(title)}\n", *map(board_markdown, boards)])

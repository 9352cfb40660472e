"""Boards as GitHub-flavoured Markdown."""

import html
import re
from collections.abc import Sequence
from urllib.parse import quote

from advbench.publishing.boards import Board
from advbench.publishing.sheets import Sheet, sheet_of
from advbench.results.flags import meaning
from advbench.results.schema import on_one_line

# An underscore between letters is never emphasis, and leaving it alone keeps `pgd_at` readable in the source.
_MARKUP = re.compile(r"[\\`*\[\]|~$#@]|(?<![^\W_])_|_(?![^\W_])|:(?=\S)|(?<=www)\.")


def escaped(text: str) -> str:
    return html.escape(_MARKUP.sub(r"\\\g<0>", on_one_line(text)), quote=False)


def _line(cells: Sequence[str]) -> str:
    return f"| {' | '.join(cells)} |"


def sheet_markdown(sheet: Sheet) -> str:
    texts: dict[str, list[str]] = {"Rank": [], "Defense": [], "Network and recipe": [], "Flags": []}
    for line in sheet.lines:
        link = quote(line.credit.link, safe=":/?#&=%+@,;~")
        name = f"[{escaped(line.name)}]({link})" if link else escaped(line.name)
        for cells, text in zip(
            texts.values(), (line.rank, name, escaped(line.about), escaped(", ".join(line.flags))), strict=True
        ):
            cells.append(text)
    words = [(title, "---:" if title == "Rank" else ":---", *cells) for title, cells in texts.items() if any(cells)]
    figures = zip(
        *([f"**{text}**" if place == 1 else text for text, place in line.cells] for line in sheet.lines), strict=True
    )
    numbers = [(escaped(title), "---:", *cells) for title, cells in zip(sheet.header, figures, strict=True)]
    columns = [
        *(each for each in words if each[0] != "Flags"),
        *numbers,
        *(each for each in words if each[0] == "Flags"),
    ]
    flags = sorted({flag for line in sheet.lines for flag in line.flags})
    blocks = [
        f"## {escaped(sheet.caption)}",
        "\n".join(map(_line, zip(*columns, strict=True))),
        " ".join(map(escaped, sheet.notes)),
        "\n".join(f"- {escaped(f'Flag {flag}: {meaning(flag)}')}" for flag in flags),
    ]
    return "\n\n".join(filter(None, blocks))


def board_markdown(board: Board) -> str:
    return "\n\n".join(sheet_markdown(sheet_of(board, table)) for table in board.tables) + "\n"


def document_markdown(title: str, boards: Sequence[str]) -> str:
    return "\n".join([f"# {escaped(title)}\n", *boards])

"""Boards as booktabs tables, with the best of each column in bold and the second underlined."""

import re
import unicodedata
from collections.abc import Mapping, Sequence
from functools import cache

from advbench.publishing.boards import Board
from advbench.publishing.sheets import Line, Sheet, sheet_of
from advbench.publishing.standings import Cell
from advbench.results.flags import meaning
from advbench.results.schema import on_one_line

ROWS_ON_A_PAGE = 25
LINE, GAP, LEAST_NAME, MOST_HEADING = 340, 6, 84, 44
"""In points. The line is an article's, and a wider table is split into several."""
_GREEK = {
    letter: rf"\ensuremath{{\{unicodedata.name(letter).split()[-1].lower().replace('lamda', 'lambda')}}}"
    for letter in "αβγδζηθικλμνξπρστυφχψω"
}
_SPECIAL = {
    **{sign: f"\\{sign}" for sign in "&%$#_{}"},
    **_GREEK,
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    '"': r"\texttt{\char34}",
    "`": r"\textasciigrave{}",
    "'": r"\textquotesingle{}",
    "–": "--",
    "±": r"$\pm$",
    "≤": r"$\leq$",
    "ε": r"$\varepsilon$",
    "∞": r"$_\infty$",
}


def escaped(text: str) -> str:
    """pdfLaTeX stops at a letter that it has no glyph for, so those past Latin-1 are written as code points."""

    def spelled(sign: str) -> str:
        return _SPECIAL.get(sign) or (
            sign if re.match("[ -~À-ÏÑ-Ýß-ïñ-ýÿčćěłńřśšźżž]", sign) else f"[U+{ord(sign):04X}]"
        )

    signs = unicodedata.normalize("NFC", on_one_line(text))
    return "".join(
        spelled(sign) + "{}" * (sign == after == "-") for sign, after in zip(signs, f"{signs[1:]} ", strict=False)
    )


@cache
def _sign_width(sign: str) -> float:
    """A little more than it takes in the footnote size, in points. A code point is spelled out."""
    widths = {**dict.fromkeys(" .,:;il", 2.8), **dict.fromkeys("mwMW%@±≤=+∞", 8.2)}
    return widths.get(sign, 7 if sign.isupper() else 4.9) if len(escaped(sign)) < 8 or sign in _SPECIAL else 44


def _width(text: str) -> float:
    return sum(map(_sign_width, text))


def _pieces(text: str, most: float) -> list[str]:
    """Lines no wider than that, broken after a space or a sign where there is one."""
    lines = [""]
    for word in re.findall(r"[^ _@/=,]*[ _@/=,]*", text):
        for piece in [word] if _width(word) <= most else word:
            if lines[-1] and _width((lines[-1] + piece).rstrip()) > most:
                lines.append("")
            lines[-1] += piece
    return [line.strip() for line in lines]


def _stacked(lines: Sequence[str], side: str, anchor: str) -> str:
    if len(lines) == 1:
        return lines[0]
    return rf"\begin{{tabular}}[{anchor}]{{@{{}}{side}@{{}}}}" + r"\\{}".join(lines) + r"\end{tabular}"


def _score(cell: Cell) -> str:
    mean, _, spread = cell.text.partition(" ± ")
    mean = ["%s", r"\textbf{%s}", r"\underline{%s}"][cell.place] % escaped(mean)
    return rf"{mean}\,{{\tiny$\pm${spread}}}" if spread else mean


def _name(line: Line, marks: Mapping[str, str], most: float) -> str:
    flags = ",".join(marks[flag] for flag in line.flags)
    # A citation may come out as long as "Author et al. (2020)", so it goes where it can be broken.
    cited = rf"~\cite{{{line.credit.citation}}}" if line.credit.citation else ""
    lines = [escaped(each) for each in _pieces(line.name, most - 3.5 * len(flags))]
    lines[-1] += cited + (rf"$^{{{flags}}}$" if flags else "")
    lines += [rf"{{\scriptsize {escaped(each)}}}" for each in _pieces(line.about, most) if each]
    return (
        rf"\parbox[t]{{{most:.0f}pt}}{{\raggedright " + r"\\{}".join(lines) + r"\strut}"
        if cited
        else _stacked(lines, "l", "t")
    )


def _parts(sheet: Sheet, widths: Sequence[float], room: float) -> list[list[int]]:
    """The columns of each table that the sheet is split into."""
    count, parts = len(widths), [list[int]()]
    for column in (*range(count - sheet.leading, count), *range(count - sheet.leading)):
        if parts[-1] and sum(widths[each] for each in (*parts[-1], column)) > room:
            parts.append([])
        parts[-1].append(column)
    return [sorted(part) for part in parts]


def sheet_latex(sheet: Sheet) -> str:
    marks = {flag: str(place) for place, flag in enumerate(sorted({f for line in sheet.lines for f in line.flags}), 1)}
    headings = [_pieces(title, MOST_HEADING) for title in sheet.header]
    widths = [
        GAP + max(map(_width, (*lines, *(line.cells[column].text.replace(" ± ", "") for line in sheet.lines))))
        for column, lines in enumerate(headings)
    ]
    ranks = ["Rank", *(line.rank for line in sheet.lines)] if sheet.lines[0].rank else []
    room = LINE - GAP - (GAP + max(map(_width, ranks)) if ranks else 0)
    sentences = [sheet.caption.rstrip(".") + ".", *sheet.notes, "Best in bold, second underlined."]
    caption = " ".join(
        [*map(escaped, sentences), *(rf"$^{{{mark}}}${escaped(meaning(flag))}" for flag, mark in marks.items())]
    )
    tables = []
    for number, part in enumerate(_parts(sheet, widths, room - LEAST_NAME)):
        most = min(room - sum(widths[each] for each in part), 2 * LEAST_NAME)
        rows = [["Defense", *(_stacked([*map(escaped, headings[each])], "r", "b") for each in part)]]
        rows += [[_name(line, marks, most), *(_score(line.cells[each]) for each in part)] for line in sheet.lines]
        rows = [[escaped(rank), *row] for rank, row in zip(ranks, rows, strict=True)] if ranks else rows
        title = (
            rf"\caption{{{escaped(sheet.caption)}, continued.}}"
            if number
            else rf"\caption{{{caption}}}\label{{tab:{sheet.label}}}"
        )
        tables.append(
            _environment(
                title,
                "r" * bool(ranks) + "l" + "r" * len(part),
                ["{}" * row[0].startswith(("[", "*")) + " & ".join(row) + r" \\" for row in rows],
            )
        )
    return "\n\n".join(tables)


def _environment(caption: str, alignment: str, rows: Sequence[str]) -> str:
    size, head = r"\footnotesize\setlength{\tabcolsep}{3pt}", [r"\toprule", rows[0], r"\midrule"]
    if len(rows) - 1 > ROWS_ON_A_PAGE:
        opening = ["{" + size, rf"\begin{{longtable}}{{{alignment}}}", caption + r" \\", *head, r"\endfirsthead"]
        return "\n".join([*opening, *head, r"\endhead", *rows[1:], r"\bottomrule", r"\end{longtable}}"])
    opening = [r"\begin{table}[htbp]", r"\centering" + size, caption, rf"\begin{{tabular}}{{{alignment}}}", *head]
    return "\n".join([*opening, *rows[1:], r"\bottomrule", r"\end{tabular}", r"\end{table}"])


def board_latex(board: Board) -> str:
    """For `\\input`. It needs booktabs, and longtable too if a table is longer than a page."""
    return "\n\n".join(sheet_latex(sheet_of(board, table)) for table in board.tables) + "\n"


def document_latex(title: str, boards: Sequence[str]) -> str:
    preamble = [
        r"\documentclass{article}",
        r"\usepackage{booktabs,longtable}",
        r"\setlength{\belowcaptionskip}{6pt}",
        r"\setlength{\LTcapwidth}{\textwidth}",
        r"\begin{document}",
        rf"\section*{{{escaped(title)}}}",
    ]
    return "\n".join([*preamble, "\\clearpage\n".join(boards), r"\end{document}", ""])

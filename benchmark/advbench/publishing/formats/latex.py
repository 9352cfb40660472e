"""Boards as booktabs tables, with the best of each column in bold and the second underlined."""

import re
import unicodedata
from collections.abc import Sequence

from advbench.publishing.standings import Board, Entry, Table
from advbench.results.schema import on_one_line

ROWS_ON_A_PAGE = 25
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


def _score(table: Table, entry: Entry, column: str) -> str:
    mean, _, spread = table.text(entry.figure(column)).partition(" ± ")
    mean = ["%s", r"\textbf{%s}", r"\underline{%s}"][table.podium(entry, column)] % escaped(mean)
    return rf"{mean}\,{{\scriptsize$\pm${spread}}}" if spread else mean


def _table(board: Board, table: Table, label: str) -> str:
    marks = {flag: str(place) for place, flag in enumerate(table.flags, 1)}
    first, described = table.entries[0].first, {"arch": "Network", "recipe": "Recipe"}
    varied = [name for name in described if any(entry.first[name] != first[name] for entry in table.entries)]
    common = [f"{heading}: {first[name]}." for name, heading in described.items() if name not in varied and first[name]]
    seeds = ["Seeds"] if table.has_seeds else []
    header = ["Rank", "Defense", *map(described.get, varied), *seeds, "Clean", *table.attacks, "Worst", "95% interval"]
    lines = []
    for entry in table.entries:
        flags = rf"$^{{{','.join(map(marks.__getitem__, entry.flags))}}}$" if entry.flags else ""
        cited = rf"~\cite{{{entry.credit.citation}}}" if entry.credit.citation else ""
        cells = [
            escaped(entry.rank),
            escaped(entry.name) + cited + flags,
            *(escaped(entry.first[name]) for name in varied),
        ]
        cells += [*(str(len(entry.rows)) for _ in seeds), *(_score(table, entry, name) for name in table.columns)]
        lines.append(" & ".join([*cells, escaped(table.interval_text(entry))]) + r" \\")
    sentences = [f"{board.title}, {table.caption}.", *common, *table.notes, "Best in bold, second underlined."]
    flag_notes = [rf"$^{{{marks[flag]}}}${escaped(f'{flag}: {meaning}')}" for flag, meaning in table.flags.items()]
    caption = rf"\caption{{{' '.join([*map(escaped, sentences), *flag_notes])}}}\label{{tab:{label}}}"
    alignment = "rl" + "l" * len(varied) + "r" * (len(header) - len(varied) - 2)
    head = [r"\toprule", " & ".join(escaped(str(name)) for name in header) + r" \\", r"\midrule"]
    if len(lines) > ROWS_ON_A_PAGE:
        opening = [
            rf"\begin{{longtable}}{{{alignment}}}",
            caption + r" \\",
            *head,
            r"\endfirsthead",
            *head,
            r"\endhead",
        ]
        return "\n".join([*opening, *lines, r"\bottomrule", r"\end{longtable}"])
    opening = [r"\begin{table}[htbp]", r"\centering\small", caption, rf"\begin{{tabular}}{{{alignment}}}", *head]
    return "\n".join([*opening, *lines, r"\bottomrule", r"\end{tabular}", r"\end{table}"])


def board_latex(board: Board) -> str:
    """For `\\input`. It needs booktabs, and longtable too if a table is longer than a page."""
    labels = (board.name.replace("_", "-") + (f"-{place + 1}" if place else "") for place in range(len(board.tables)))
    return "\n\n".join(_table(board, table, label) for table, label in zip(board.tables, labels, strict=True)) + "\n"


def document_latex(title: str, boards: Sequence[Board]) -> str:
    preamble = [
        r"\documentclass{article}",
        r"\usepackage[landscape,margin=15mm]{geometry}",
        r"\usepackage{booktabs,graphicx,longtable}",
        "% A table that is wider than the page is scaled down to fit.",
        r"\newsavebox{\board}",
        r"\AddToHook{env/tabular/before}{\begin{lrbox}{\board}}",
        r"\AddToHook{env/tabular/after}{\end{lrbox}%",
        r"  \resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{\usebox{\board}}}",
        r"\setlength{\belowcaptionskip}{6pt}",
        r"\setlength{\LTcapwidth}{\textwidth}",
        r"\begin{document}",
        rf"\section*{{{escaped(title)}}}",
    ]
    return "\n".join([*preamble, "\\clearpage\n".join(map(board_latex, boards)), r"\end{document}", ""])

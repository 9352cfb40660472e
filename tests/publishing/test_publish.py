import csv
import json
import re
import shutil
import subprocess
import sys
from html.parser import HTMLParser

import numpy as np
import pytest
import torch
from markdown_it import MarkdownIt

import advbench
from advbench.leaderboard.boards import update_all_boards
from advbench.leaderboard.withdrawal import withdraw
from advbench.publishing.publication import publish
from made_up_runs import add_attack, first_right, make_run
from support import ROOT, cli, linear_problem

AWKWARD = ["<b>a_b&c|d</b>", "=1+1", r"\input{x} $#%^~", '*a* [b](c) `d` _e_ --f "g" &amp; \\', "../../up β 防"]
BOARD = "digits_linf_8-255"


class Page(HTMLParser):
    """The tags, links and table cells of some HTML."""

    def __init__(self, text):
        super().__init__()
        self.tags, self.links, self.lines, self.in_cell = [], [], [], False
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [value for name, value in attributes if name in ("href", "src")]
        if tag == "tr":
            self.lines.append([])
        elif tag in ("td", "th"):
            self.in_cell = True
            self.lines[-1].append("")

    def handle_endtag(self, tag):
        self.in_cell &= tag not in ("td", "th")

    def handle_data(self, data):
        if self.in_cell:
            self.lines[-1][-1] += data


def published(out, **options):
    update_all_boards(out)
    return publish(out=out, **options).folder


def markdown_page(site, name=BOARD):
    return Page(MarkdownIt("commonmark").enable("table").render((site / "tables" / f"{name}.md").read_text("utf-8")))


@pytest.fixture
def lab(tmp_path):
    """On 1,000 images: two defenses that tie, and two that are each clearly worse."""
    for name, clean, rights, fields in [
        ("trades", 820, [560, 540], {}),
        ("mart", 800, [540], {"arch": "wide"}),
        ("fbf", 840, [430], {"flags": ["catastrophic-overfitting"]}),
        ("normal", 950, [9], {}),
    ]:
        for seed, right in enumerate(rights):
            run = make_run(tmp_path, name, 1000, first_right(clean, 1000), seed=seed, **fields)
            add_attack(run, first_right(right, 1000))
    add_attack(run, first_right(20, 1000), "autoattack", "standard")
    add_attack(make_run(tmp_path, "normal", 1000, name="normal-small", eps=2 / 255), first_right(300, 1000))
    return tmp_path


@pytest.fixture
def awkward(tmp_path):
    for place, name in enumerate(AWKWARD):
        run = make_run(tmp_path, name, name=f"run{place}", arch=name, recipe=name, class_names=[name] * 10)
        add_attack(run, first_right(90 - place), attack=name)
    return published(tmp_path, title=AWKWARD[0])


def test_seeds_are_summarised_and_ties_shown(lab):
    header, *lines = markdown_page(published(lab)).lines
    table = [[line[header.index(name)] for name in ("Rank", "Defense", "Seeds", "Worst")] for line in lines]
    assert table == [
        ["1–2", "trades", "2", "55.0 ± 1.4"],
        ["1–2", "mart", "1", "54.0"],
        ["3", "fbf", "1", "43.0"],
        ["4", "normal", "1", "0.9"],
    ]


def test_rows_on_other_images_or_threats_are_ranked_apart_even_from_one_file(tmp_path):
    for name, fields in {
        "a": {},
        "b": {"n": 50},
        "c": {"images": "others"},
        "d": {"eps": 0.5},
        "e": {"dataset": "x"},
    }.items():
        add_attack(make_run(tmp_path, name, **fields), first_right(20, fields.get("n", 100)))
    texts = [path.read_text().splitlines(True) for path in update_all_boards(tmp_path) if "fast" not in path.name]
    (tmp_path / "pasted.csv").write_text("".join(line for text in texts for line in text))
    text = (publish("pasted.csv").folder / "leaderboard.md").read_text("utf-8")
    assert len(set(re.findall("^## .*", text, re.MULTILINE))) == 5
    assert re.findall(r"^\| ([\d–]+) \|", text, re.MULTILINE) == ["1"] * 5


def test_two_peoples_models_of_one_name_and_seed_are_not_averaged(tmp_path):
    for name, right in [("ours", 60), ("theirs", 10)]:
        add_attack(make_run(tmp_path, "mine", name=name, model_key=name), first_right(right))
    assert [line[1] for line in markdown_page(published(tmp_path)).lines[1:]] == ["mine (ours)", "mine (theirs)"]


def test_latex_has_the_best_in_bold_and_the_second_underlined(lab):
    text = (published(lab) / "tables" / f"{BOARD}.tex").read_text()
    assert sorted(re.findall(r"\\textbf\{(.*?)\}", text)) == ["2.0", "55.0", "55.0", "95.0"]
    assert sorted(re.findall(r"\\underline\{(.*?)\}", text)) == ["54.0", "54.0", "84.0"]
    assert all(rule in text for rule in (r"\toprule", r"\midrule", r"\bottomrule"))


def test_robustbench_entries_say_whether_autoattack_ran(lab):
    folder = published(lab) / "robustbench" / "model_info" / "digits" / "Linf"
    ran, not_run = (json.loads((folder / f"{name}-0.json").read_text()) for name in ("normal", "fbf"))
    assert [ran[key] for key in ("eps", "clean_acc", "autoattack_acc", "external")] == [
        "8/255",
        "95.00",
        "2.00",
        "0.90",
    ]
    assert "autoattack_acc" not in not_run and not_run["external"] == "43.00"


def test_awkward_names_are_plain_text_in_every_output(awkward):
    markdown = markdown_page(awkward)
    assert [line[1:3] for line in markdown.lines[1:]] == [[name, f"{name}, {name}"] for name in AWKWARD]
    assert not {"b", "em", "a", "code"}.intersection(markdown.tags)
    board = Page((awkward / "index.html").read_text("utf-8"))
    assert all(line[1].startswith(name) for line, name in zip(board.lines[1:], AWKWARD, strict=True))
    assert not any("<b>a_b" in path.read_text("utf-8") for path in awkward.rglob("*.html"))
    assert sorted(json.loads(path.read_text())["name"] for path in awkward.glob("robustbench/**/*.json")) == sorted(
        AWKWARD
    )
    with (awkward / "tables" / f"{BOARD}.csv").open(encoding="utf-8") as file:
        assert not any(cell.startswith("=") for line in csv.reader(file) for cell in line)
    assert r"\textless{}b\textgreater{}a\_b\&c\textbar{}d" in (awkward / "leaderboard.tex").read_text("utf-8")


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="pdflatex is not installed")
def test_the_latex_compiles_with_awkward_names_and_long_tables(awkward, tmp_path):
    for place in range(40):
        add_attack(make_run(tmp_path, f"d{place}", dataset="long", flags=["randomized"]), first_right(place))
    command = ["pdflatex", "-interaction=nonstopmode", "-halt-on-error", "-no-shell-escape", "leaderboard.tex"]
    done = subprocess.run(command, cwd=published(tmp_path), capture_output=True, text=True, errors="replace")
    assert done.returncode == 0, done.stdout[-2000:]
    assert not re.findall("Missing character|Overfull", (awkward / "leaderboard.log").read_text("latin-1"))


@pytest.mark.parametrize("records", [True, False])
def test_every_link_is_relative_and_leads_to_a_file(lab, records):
    (analyses := lab / "runs" / "fbf-0" / "analyses").mkdir()
    for suffix in ("png", "csv", "txt"):
        (analyses / f"spectrum.{suffix}").write_text("<verdict>")
    (lab / "runs" / "unfinished" / "analyses").mkdir(parents=True)
    site = published(lab)
    tables = (site / "leaderboard.md").read_bytes()
    if not records:
        shutil.rmtree(lab / "runs")
        publish(out=lab)
    assert (site / "leaderboard.md").read_bytes() == tables
    assert len(list(site.glob("rows/*.html"))) == 6
    for path in site.rglob("*.html"):
        for link in Page(path.read_text("utf-8")).links:
            assert not link.startswith("/")
            assert (path.parent / link).is_file(), (path, link)
    row = (site / "rows" / "fbf-0.html").read_text("utf-8")
    assert [text in row for text in ("Accuracy by class", "spectrum.png", "&lt;verdict&gt;", "advbench run")] == [
        records
    ] * 4
    assert "Accuracy against the radius" in (site / "rows" / "normal-0.html").read_text("utf-8")


def test_accuracy_by_class(tmp_path):
    add_attack(make_run(tmp_path, "a", clean=first_right(93)), first_right(25))
    lines = Page((published(tmp_path) / "rows" / "a-0.html").read_text("utf-8")).lines
    assert ["class 2", "10", "", "30.0", "100.0"] in lines
    assert ["class 5", "10", "", "20.0", "90.0"] in lines


def test_publishing_again_removes_a_withdrawn_row_and_keeps_the_users_files(lab):
    (site := published(lab)).joinpath("CNAME").write_text("example.org")
    withdraw("fbf", lab, reason="a bug in <training>")
    publish(out=lab)
    assert not list(site.rglob("fbf*"))
    assert "a bug in &lt;training&gt;" in (site / "index.html").read_text("utf-8")
    assert (site / "CNAME").exists()


def test_a_page_that_advbench_did_not_write_is_never_overwritten(lab):
    update_all_boards(lab)
    (lab / "index.html").write_text("ours")
    result = cli("publish", "--to", lab)
    assert (result.exit_code, (lab / "index.html").read_text()) == (2, "ours")
    assert "in the way" in result.stderr


def test_a_boards_run_column_cannot_reach_outside_the_site(tmp_path):
    add_attack(make_run(tmp_path, "a"), first_right(25))
    for path in update_all_boards(tmp_path):
        path.write_text(path.read_text().replace(",a-0,", ",../../../escaped,"))
    site = publish(to=tmp_path / "deep" / "er" / "site").folder
    assert all(path.is_relative_to(site) for path in tmp_path.rglob("*escaped*"))


@pytest.mark.parametrize(
    ("arguments", "cause"), [([], "advbench run"), (["none.csv"], "not a file"), (["--format", "latx"], "'latex'")]
)
def test_bad_requests_name_the_remedy(arguments, cause):
    result = cli("publish", *arguments)
    assert result.exit_code == 2
    assert cause in result.stderr


def test_publishing_needs_no_torch(lab):
    update_all_boards(lab)
    code = "import sys; from advbench.cli import main; main(['publish'], standalone_mode=False)\n"
    code += "sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True).returncode == 0
    assert (lab / "site" / "index.html").exists()


def test_the_site_sorts_filters_and_fits_a_phone(lab):
    pytest.importorskip("playwright", reason="playwright is not installed")
    script = advbench.import_file(ROOT / "scripts" / "screenshot_site.py")
    if not script.CHROMIUM:
        pytest.skip("Chromium is not installed")
    site, faults = published(lab), []
    with script.chromium() as browser:
        page = browser.new_page(viewport={"width": 360, "height": 740}, offline=True)
        page.on("pageerror", lambda error: faults.append(error))
        page.on("requestfailed", lambda request: faults.append(request.url))
        page.goto((site / "index.html").as_uri())

        def names():
            return " ".join(page.locator(".board tbody tr:visible .name a").all_text_contents())

        def sorted_by(column):
            page.get_by_role("button", name=column).click()
            return names()

        assert names() == "trades mart fbf normal"
        assert [sorted_by("Clean"), sorted_by("Clean")] == ["normal fbf trades mart", "mart trades fbf normal"]
        assert sorted_by("Defense") == "fbf mart normal trades"
        assert [sorted_by("autoattack"), sorted_by("autoattack")] == ["normal trades mart fbf"] * 2
        assert sorted_by("Rank") == "trades mart fbf normal"
        page.fill("[name=words]", "MA")
        assert (names(), page.inner_text(".count"), page.locator(".point.filtered").count()) == (
            "mart normal",
            "2 of 4 rows",
            2,
        )
        page.select_option("[name=network]", "wide")
        assert names() == "mart"
        page.select_option("[name=flag]", "catastrophic-overfitting")
        assert page.is_visible(".nothing")
        page.fill("[name=words]", "")
        page.select_option("[name=network]", "")
        assert names() == "fbf"
        page.select_option("[name=flag]", label="No flags")
        assert names() == "trades mart normal"
        assert page.evaluate("document.documentElement.scrollWidth") == 360
        page.click(".board .name a >> text=normal")
        page.wait_for_url("**/normal-0.html")
        assert (page.inner_text("h1"), page.evaluate("document.documentElement.scrollWidth")) == ("normal", 360)
    assert not faults


def test_publishing_keeps_other_formats_and_what_people_filled_in(lab):
    entry = (site := published(lab)) / "robustbench" / "model_info" / "digits" / "Linf" / "fbf-0.json"
    entry.write_text(json.dumps(json.loads(entry.read_text()) | {"link": "https://example.org", "authors": "Us"}))
    before = {path: path.read_bytes() for path in site.rglob("*") if path.is_file()}
    publish(out=lab, formats=["latex"])
    assert {path: path.read_bytes() for path in site.rglob("*") if path.is_file()} == before
    publish(out=lab)
    assert [json.loads(entry.read_text())[key] for key in ("link", "authors")] == ["https://example.org", "Us"]


def test_a_full_disk_leaves_the_old_site_whole(lab, monkeypatch):
    def cut_short(_source, destination):
        destination.write_bytes(b"b")
        raise OSError(28, "No space left on device")

    before = {path: path.read_bytes() for path in published(lab).rglob("*") if path.is_file()}
    monkeypatch.setattr("shutil.copyfile", cut_short)
    with pytest.raises(OSError, match="No space"):
        publish(out=lab, title="Another title")
    assert {path: path.read_bytes() for path in (lab / "site").rglob("*") if path.is_file()} == before


def test_private_images_and_local_paths_are_neither_published_nor_committed(tmp_path):
    model, images, labels = linear_problem()
    (folder := tmp_path / "secret lab").mkdir()
    np.savez(folder / "scans.npz", images=images.numpy(), labels=labels.numpy())
    torch.save(model.state_dict(), folder / "best.pt")
    (folder / "net.py").write_text(
        "from support import linear_problem, linear_problem\ndef load(): return linear_problem()[0]"
    )
    files = ("--model", f"{folder}/net.py:load", "--weights", folder / "best.pt", "--dataset", folder / "scans.npz")
    assert cli("run", *files, "--eps", "2/255", "--out", "out").exit_code == 0

    def site(**options):
        return "".join(
            path.read_text("utf-8") for path in publish(out="out", **options).folder.rglob("*") if path.is_file()
        )

    text = site()
    assert "secret" not in text and "data:image/png" not in text
    assert "--model net.py:load --weights best.pt" in text and "--eps 2/255" in text
    assert cli("verify", "out/site/tables/scans_linf_2-255.csv", "--out", "out", "--records-only").exit_code == 0
    assert "data:image/png" in site(examples=2)
    subprocess.run(["git", "init", "-q", "out"], check=True)
    added = subprocess.run(["git", "-C", "out", "add", "-n", "runs"], check=True, capture_output=True, text=True).stdout
    assert "run.json" in added and "images/" not in added

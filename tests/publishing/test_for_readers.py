"""Tables that go into a paper as they are, and a site that answers a visitor's first questions."""

import html
import re
import shlex
import shutil
import subprocess

import pytest

import advbench
from made_up_runs import add_attack, first_right, make_run
from support import ROOT, cli
from tiny_runs import PLUGIN, TINY, write

TABLES = """
    [main]
    caption = "Accuracy at 50% of the cost"
    rows = [{name = "weak", title = "Theirs", citation = "key2020"}, "strong"]
    columns = [
        {board = "digits_linf_8-255", column = "clean"},
        {board = "digits_linf_2-255"},
        {board = "digits_linf_8-255"},
        {board = "digits_linf_8-255", column = "class 5", title = "Fives"},
        {board = "digits_linf_8-255", column = "worst_class", title = "Hardest"},
    ]
"""


@pytest.fixture
def two_radii():
    for name, near, far in (("strong", 80, 55), ("weak", 70, 30)):
        add_attack(make_run(".", name, clean=first_right(90)), first_right(far))
        add_attack(
            make_run(".", name, clean=first_right(90), name=f"{name}-near", eps=2 / 255, images="b"), first_right(near)
        )
    advbench.merge()


def test_an_author_chooses_rows_and_puts_radii_side_by_side(two_radii):
    write("tables.toml", TABLES)
    folder = advbench.publish().folder / "tables"
    lines = [line for line in (folder / "main.md").read_text("utf-8").splitlines() if line.startswith("| ")]
    assert lines[0] == "| Defense | Clean | L∞, ε = 2/255 | L∞, ε = 8/255 | Fives | Hardest |"
    assert lines[2:] == [
        "| Theirs | **90.0** | 70.0 | 30.0 | 30.0 | 30.0 |",
        "| strong | **90.0** | **80.0** | **55.0** | **50.0** | **50.0** |",
    ]
    assert all(text in (folder / "main.tex").read_text() for text in (r"Theirs~\cite{key2020}", r"at 50\% of"))


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('"strong"]', '"strang"]', "strong"),
        ("2-255", "3-255", "digits_linf_2-255"),
        ('"clean"', '"claen"', "clean"),
        ("rows", "row", "rows"),
    ],
)
def test_a_slip_in_the_choice_is_named(two_radii, old, new, cause):
    write("tables.toml", TABLES.replace(old, new))
    result = cli("publish")
    assert result.exit_code == 2 and "[main]" in result.stderr and cause in result.stderr.rpartition("[main]")[2]


@pytest.fixture
def our_site():
    for folder in ("leaderboards", "runs"):
        shutil.copytree(ROOT / folder, folder)
    shutil.copy(ROOT / "tables.toml", ".")
    return advbench.publish().folder.resolve()


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="pdflatex is not installed")
def test_every_table_of_ours_fits_an_articles_page(our_site):
    inputs = "".join(rf"\input{{tables/{path.name}}}\clearpage" for path in our_site.glob("tables/*.tex"))
    write(
        our_site / "paper.tex",
        rf"\documentclass{{article}}\usepackage{{booktabs}}\begin{{document}}{inputs}\end{{document}}",
    )
    command = ["pdflatex", "-interaction=nonstopmode", "-halt-on-error", "-no-shell-escape", "paper.tex"]
    done = subprocess.run(command, cwd=our_site, capture_output=True, text=True, errors="replace")
    assert done.returncode == 0 and inputs.count("input") > 10, done.stdout[-2000:]
    assert not re.findall("Overfull.*|Float too large", (our_site / "paper.log").read_text("latin-1"))


def test_a_rows_first_command_gives_its_headline_figure():
    words = "run", "--plugin", write("own.py", PLUGIN.read_text()), *TINY[2:], "--defense", "noisy"
    for attacks in (("--attack", "square", "--set", "square.queries=3"), (), ("--suite", "one")):
        assert cli(*words, *attacks).exit_code == 0
    page = next(advbench.publish().folder.glob("rows/*.html")).read_text("utf-8")
    assert advbench.Registry().get("attacks", "fast").__doc__.splitlines()[0] in page
    headline = float(re.search(r"Worst case</dt><dd>([\d.]+)%", page)[1])
    for command in html.unescape(re.search(r"<code>(advbench run.*?)</code>", page, re.DOTALL)[1]).split("&&"):
        assert cli(*shlex.split(command)[1:], "--out", "elsewhere").exit_code == 0
    assert advbench.read_board("elsewhere/leaderboards/blobs_linf_0.06.csv")[0]["worst"] == pytest.approx(
        headline, abs=0.05
    )


def test_a_rows_page_names_the_view_that_found_the_breaks():
    assert cli("run", *TINY, "--defense", "bit_depth", "--attack", "pgd_eot,fast").exit_code == 0
    page = next(advbench.publish().folder.glob("rows/*.html")).read_text("utf-8")
    assert re.search(r"next best attack, pgd_eot.*straight_through \(\d+\)", page)


@pytest.fixture
def phone():
    pytest.importorskip("playwright", reason="playwright is not installed")
    script = advbench.import_file(ROOT / "scripts" / "screenshot_site.py")
    if not script.CHROMIUM:
        pytest.skip("Chromium is not installed")
    with script.chromium() as browser:
        yield browser.new_page(viewport={"width": 360, "height": 740}, offline=True)


def test_our_site_answers_a_visitor_on_a_phone(our_site, phone):
    phone.goto((our_site / "index.html").as_uri())
    main = phone.locator(".ranking").first
    assert main.locator("tbody tr").count() > 10 and "a tie" in main.locator(".verdict").inner_text()
    assert main.locator(".scroller").evaluate("box => box.scrollHeight <= box.clientHeight + 1")
    main.locator("tbody tr").nth(12).scroll_into_view_if_needed()
    phone.wait_for_function("Math.abs(document.querySelector('thead .name').getBoundingClientRect().top) < 2")

    phone.fill("[name=words]", "phaseat regularizer")
    assert not phone.is_visible(".nothing") and phone.locator(".ranking:visible").count() == 1
    labels = phone.locator(".point text:visible").all_text_contents()
    assert len(labels) == 2 and all(label.startswith("phaseat") for label in labels)
    phone.fill("[name=words]", "")

    main.get_by_role("button", name="Clean").click()
    main.locator("tbody a").first.click()
    assert phone.inner_text("h1") == "normal"
    phone.go_back()
    assert main.locator("tbody a").first.inner_text() == "normal"

    phone.get_by_role("link", name="blackbox").click()
    first = phone.locator("tbody tr").first
    assert first.locator("a").inner_text() == "phaseat" and "masked-gradients" in first.inner_text()
    overall = first.locator("td.number").nth(1).inner_text()
    first.locator("a").click()
    assert f"fast leaves {overall}%" in phone.inner_text(".reason")
    assert "called adaptive in the whitebox suite" in phone.inner_text("main")


def test_unusual_rows_are_shown_for_what_they_are(phone):
    add_attack(make_run(".", "lost"), first_right(90), flags=["unreliable"])
    add_attack(disputed := make_run(".", "disputed-one"), first_right(60))
    add_attack(disputed, first_right(40), "dispute", "custom", ranks=False)
    write(disputed.path / "analyses" / "sanity.txt", "All is well.")
    advbench.withdraw(add_attack(make_run(".", "gone"), first_right(70)).name, reason="It saw the test set.")
    phone.goto((advbench.publish().folder.resolve() / "index.html").as_uri())
    first, last = phone.locator(".board tbody tr").all_inner_texts()
    assert "disputed\t" in first.replace("\n", "\t").replace(" ", "") and "40.0" in first
    assert last.split()[:2] == ["–", "lost"] and "≤ 90.0" in last
    assert "gone (seed 0): It saw the test set." in " ".join(phone.inner_text("main").split())
    phone.locator(".board tbody a").first.click()
    assert "All is well." in phone.inner_text(".analysis")

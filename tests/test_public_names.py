import re

import advbench
from support import ROOT


def test_the_manual_lists_every_public_name_and_no_other():
    table = (ROOT / "docs" / "api.md").read_text().partition("## Every public name")[2]
    listed = {name for line in re.findall(r"(?m)^\| (`.*?) \|", table) for name in re.findall(r"`(\w+)", line)}
    assert listed == set(dir(advbench))
    assert all(hasattr(advbench, name) for name in listed)

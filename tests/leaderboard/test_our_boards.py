import shutil
from dataclasses import replace

from advbench import Registry, Request, read_config
from advbench.results.run_folder import RunFolder
from advbench.runs.planning import _defenses, _swept_settings
from support import ROOT, cli


def test_the_published_boards_follow_from_their_records():
    for folder in ("leaderboards", "runs"):
        shutil.copytree(ROOT / folder, folder)
    result = cli("verify", "--records-only")
    assert result.exit_code == 0, result.output
    assert "phaseat" in result.output


def test_the_experiments_file_asks_for_every_row_of_the_main_boards():
    def described(request):
        settings = frozenset(each for each in request.set if not each.endswith("=false"))
        return request.defense, settings, int(request.seed), request.recipe, request.suite or "fast", request.n or 1000

    registry = Registry()
    asked = {
        described(replace(request, defense=name, seed=seed, set=settings))
        for request in read_config(ROOT / "experiments.toml")
        for names in [_defenses(request, registry)]
        for name in names
        for settings in _swept_settings(request, name, names, registry)
        for seed in request.seed.split(",")
    }
    for run in (run for run in RunFolder.all_in(ROOT) if run.record["request"]["defense"]):
        for suite in run.suites().values():
            assert (
                described(Request(**run.record["request"] | {"suite": suite["suite"], "n": run.record["n"]})) in asked
            )

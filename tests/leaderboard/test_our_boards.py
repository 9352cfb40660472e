import shutil

from support import ROOT, cli


def test_the_published_boards_follow_from_their_records():
    for folder in ("leaderboards", "runs"):
        shutil.copytree(ROOT / folder, folder)
    result = cli("verify", "--records-only")
    assert result.exit_code == 0, result.output
    assert "phaseat" in result.output

import shlex
from pathlib import Path

import click


@click.command("new-plugin")
@click.argument("kind", type=click.Choice(["defense", "attack"]))
@click.argument("name")
@click.option("--out", metavar="DIR", default=".", help="Where the package's folder goes.  [default: .]")
def command(kind: str, name: str, out: str) -> None:
    """Write a small installable package with a working defense or attack called NAME, and a test."""
    from advbench.scaffold import new_plugin

    folder = new_plugin(kind, name, Path(out).expanduser())
    place = str(folder) if folder.is_absolute() else f"./{folder.as_posix()}"
    use = ["--defense", name] if kind == "defense" else ["--defense", "fbf", "--attack", name]
    click.echo(f"Wrote {place}. Edit {next(folder.glob('src/*/__init__.py'))}, then:")
    for words in (["pip", "install", "-e", place], ["pytest", place], ["advbench", "run", *use]):
        click.echo(f"  {shlex.join(words)}")

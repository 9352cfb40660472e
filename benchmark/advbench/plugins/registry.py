"""Load plugins, and look up what they offer."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache
from importlib.metadata import EntryPoint, entry_points
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import pluggy

from advbench.base.errors import InputError, PluginError, require, unknown
from advbench.base.numbers import ANY_RADIUS
from advbench.base.options import configure, option_values
from advbench.base.progress import say
from advbench.base.sources import imported_modules
from advbench.data.dataset import Dataset
from advbench.evaluation.attack import Attack, Search
from advbench.plugins import hookspec
from advbench.plugins.user_files import import_file
from advbench.plugins.validation import check_hooks, check_offer
from advbench.threats.threat import Threat
from advbench.threats.union import Union
from advbench.training.network import Architecture

KINDS = {
    "defenses": "defense",
    "views": "view",
    "attacks": "attack",
    "threats": "threat",
    "suites": "suite",
    "architectures": "architecture",
    "datasets": "data set",
    "loaders": "loader",
    "recipes": "recipe",
    "presets": "preset",
    "observers": "observer",
    "analyses": "analysis",
}
CONFIGURABLE_KINDS = ("defenses", "attacks", "analyses")
Settings = Mapping[str, Mapping[str, Any]]


class Entry(NamedTuple):
    item: Any
    origin: str


@cache
def _installed() -> list[EntryPoint]:
    return sorted(entry_points(group="advbench"), key=lambda entry: entry.value)


class Registry:
    """The installed plugins, and those in `files`. One that fails to load is reported and stops nothing else."""

    def __init__(self, files: Sequence[str | Path] = ()) -> None:
        self.failures: dict[str, str] = {}
        self.files: list[ModuleType] = []
        self._entries: dict[str, dict[str, Entry]] = {}
        self._manager = pluggy.PluginManager("advbench")
        self._manager.add_hookspecs(hookspec)
        for entry in _installed():
            self._register(f"{entry.dist.name if entry.dist else entry.name} ({entry.module})", entry.load)
        for path in dict.fromkeys(Path(file).expanduser().resolve() for file in files):
            if not path.is_file():
                raise InputError(f"The plugin file {path} does not exist.")
            self._register(str(path), lambda path=path: import_file(path))
            self.files += filter(None, [self._manager.get_plugin(str(path))])
        imported_modules()

    def _register(self, origin: str, load: Any) -> None:
        try:
            plugin = load()
            if not self._manager.is_registered(plugin):
                check_hooks(plugin)
                self._manager.register(plugin, origin)
        except (Exception, SystemExit) as error:
            if self._manager.has_plugin(origin):
                self._manager.unregister(name=origin)
            self._fail(origin, error)

    def _fail(self, origin: str, error: BaseException) -> None:
        self.failures[origin] = str(error) if isinstance(error, InputError) else f"{type(error).__name__}: {error}"
        say(f"Plugin {origin} is skipped: {self.failures[origin]}")

    def entries(self, kind: str) -> dict[str, Entry]:
        if kind not in self._entries:
            found: dict[str, Entry] = {}
            for hook in getattr(self._manager.hook, f"advbench_{kind}").get_hookimpls():
                try:
                    offered = check_offer(kind, hook.function())
                except Exception as error:
                    self._fail(hook.plugin_name, error)
                    continue
                for name, item in ((item.name, item) for item in offered):
                    if name in found:
                        raise PluginError(
                            f"Both {found[name].origin} and {hook.plugin_name} define the {KINDS[kind]} {name!r}. "
                            "Rename or remove one."
                        )
                    found[name] = Entry(item, hook.plugin_name)
            self._entries[kind] = found
        return self._entries[kind]

    def all(self, kind: str) -> list[Any]:
        return [entry.item for entry in self.entries(kind).values()]

    def get(self, kind: str, name: str) -> Any:
        if name not in self.entries(kind):
            raise unknown(KINDS[kind], name, self.entries(kind), self._skipped())
        return self.entries(kind)[name].item

    def _skipped(self) -> str:
        return f" These plugins failed to load: {', '.join(self.failures)}." if self.failures else ""

    def configured(self, kind: str, name: str, settings: Settings) -> Any:
        """A defense, attack or analysis with the user's options."""
        return self.with_settings(self.get(kind, name)(), settings)

    def with_settings(self, plain: Any, settings: Settings) -> Any:
        name = plain.name
        # A defense and an attack may share a name. Each then takes the options that it has.
        others = self.options_of(name, CONFIGURABLE_KINDS).keys() - option_values(plain).keys()
        return configure(
            plain, {key: value for key, value in settings.get(name, {}).items() if key not in others}, name
        )

    def options_of(self, name: str, kinds: Sequence[str]) -> dict[str, Any]:
        namesakes = [self.get(kind, name)() for kind in kinds if name in self.entries(kind)]
        return {option: value for each in namesakes for option, value in option_values(each).items()}

    def architecture(self, name: str) -> tuple[Architecture, tuple[str, ...]]:
        """The architecture, and the groups that its pattern found in the name."""
        for architecture in self.all("architectures"):
            if architecture.pattern and (match := re.fullmatch(architecture.pattern, name)):
                return architecture, match.groups()
        return self.get("architectures", name), ()

    def threat(self, norm: str, eps: str | float, eight_bit: bool = False) -> Threat:
        """Names and radii that are joined by plus signs give their union."""
        kinds = self.threat_kinds(norm)
        if len(kinds) == 1:
            return replace(kinds[0](math.inf) if eps == ANY_RADIUS else kinds[0].parse(eps), eight_bit=eight_bit)
        radii = str(eps).split("+")
        require(len(radii) == len(kinds), f"{norm} needs {len(kinds)} radii joined by +, as in 8/255+0.5, not {eps}.")
        parts = tuple(replace(kind.parse(each), eight_bit=eight_bit) for kind, each in zip(kinds, radii, strict=True))
        require(all(each.eps for each in parts), f"Each radius of {norm} must be above 0.")
        return Union(1.0, parts, eight_bit=eight_bit)

    def threat_kinds(self, norm: str) -> list[type[Threat]]:
        """Libraries write Linf and L2, so the case of a name counts only where it tells two apart."""
        known = self.entries("threats")
        names = [norm] if norm in known else [each.strip() for each in str(norm).split("+")]
        kinds = [self.get("threats", name if name in known else name.lower()) for name in names]
        require(len(set(kinds)) == len(kinds), f"{norm} names a threat twice.")
        return kinds

    def dataset(self, name: str) -> Dataset:
        path = Path(name).expanduser()
        if name in self.entries("datasets") or not (path.exists() or path.suffix or len(path.parts) > 1):
            return self.get("datasets", name)
        if not path.exists():
            raise InputError(f"The data set {path} does not exist. Check the path.")
        dataset = self._manager.hook.advbench_open_dataset(path=path)
        if dataset is None:
            raise InputError(f"{path} is not a data set. Give a folder of images, or an .npz with images and labels.")
        return dataset

    def group_settings(
        self, settings: Mapping[str, Any], kinds: Sequence[str], also: Sequence[str] = ()
    ) -> dict[str, dict[str, Any]]:
        """Turn {"owner.option": value} into {owner: {option: value}}, and check that owners and options exist.

        `also` names owners that the caller has dealt with, to be suggested for a mistyped one.
        """
        owners = {name for kind in kinds for name in self.entries(kind)}
        grouped: dict[str, dict[str, Any]] = {}
        for key, value in settings.items():
            owner, _, option = key.rpartition(".")
            if not owner:
                raise InputError(f"Write the option {key!r} with its plugin's name, as NAME.{key}.")
            if owner not in owners:
                raise unknown("owner of an option", owner, {*owners, *also}, self._skipped())
            if option not in self.options_of(owner, kinds):
                raise unknown(f"option of {owner}", option, self.options_of(owner, kinds))
            grouped.setdefault(owner, {})[option] = value
        for kind in kinds:
            for owner in grouped.keys() & self.entries(kind).keys():
                self.configured(kind, owner, grouped)
        return grouped

    def searches(self, suite: str, attacks: Sequence[Any], settings: Settings) -> dict[str, Search]:
        """The search behind each column: the named attacks if there are any, else the suite's."""
        if not attacks:
            return {name: self._search(spec, settings) for name, spec in self.get("suites", suite).columns.items()}
        return {
            spec.name if isinstance(spec, Attack) else spec: Search(spec)
            if isinstance(spec, Attack)
            else self._search(spec, settings)
            for spec in (each() if isinstance(each, type) else each for each in attacks)
        }

    def _search(self, spec: str, settings: Settings) -> Search:
        name, _, view = (spec, "", "") if spec in self.entries("attacks") else spec.partition("@")
        if name not in self.entries("attacks"):
            # A suite's column, such as `adaptive`, can be asked for by that name too.
            name = next((suite.columns[name] for suite in self.all("suites") if name in suite.columns), name)
        return Search(self.configured("attacks", name, settings), view)

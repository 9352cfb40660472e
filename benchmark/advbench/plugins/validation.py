"""Catch a plugin author's usual slips when the plugin loads, and say how to mend them."""

from collections.abc import Iterable
from dataclasses import MISSING, fields
from typing import Any, get_args, get_origin, get_type_hints

from advbench.base.errors import PluginError, unknown
from advbench.plugins import hookspec
from advbench.threats.threat import Threat
from advbench.training.defense import Defense

_HOOKS = [name for name in vars(hookspec) if name.startswith("advbench_")]


def check_hooks(plugin: Any) -> None:
    marks = {name: getattr(getattr(plugin, name), "advbench_impl", None) for name in dir(plugin)}
    marked = {name: mark.get("specname") or name for name, mark in marks.items() if isinstance(mark, dict)}
    for hook in marked.values():
        if hook not in _HOOKS:
            raise unknown("hook", hook, _HOOKS)
    for name in _HOOKS:
        if name in marks and name not in marked:
            raise PluginError(f"Put @advbench.hookimpl above {name}.")
    if not marked:
        raise PluginError("It has no function marked with @advbench.hookimpl, such as advbench_defenses.")


def check_offer(kind: str, offer: Any) -> list[Any]:
    """What one hook returned, as a list, if it is what the hook's specification declares."""
    hook = f"advbench_{kind}"
    if not isinstance(offer, Iterable):
        raise PluginError(f"{hook} must return a list, not {offer!r}.")
    (declared,) = get_args(get_type_hints(getattr(hookspec, hook))["return"])
    items = list(offer)
    for item in items:
        if get_origin(declared) is type:
            check_class(item, get_args(declared)[0])
        elif not isinstance(item, declared):
            raise PluginError(f"{hook} must return instances of {declared.__name__}, not {item!r}.")
        else:
            check_name(item.name, declared.__name__)
    return items


def check_class(kind: Any, base: type) -> None:
    """A class needs a name, and must be possible to make with no arguments but a threat's radius."""
    if not (isinstance(kind, type) and issubclass(kind, base)):
        raise PluginError(f"{kind!r} is not a subclass of {base.__name__}. Give the class itself, not an instance.")
    configurable: Any = kind
    name = getattr(kind, "name", None)
    check_name(None if name == Defense.name else name, kind.__name__)
    if base is Threat:
        configurable.parse(0)
        return
    for option in fields(configurable):
        if option.default is MISSING and option.default_factory is MISSING:
            raise PluginError(f"Give the option {option.name!r} of {kind.__name__} a default.")
    configurable()


def check_name(name: Any, owner: str) -> None:
    if not isinstance(name, str) or not name:
        raise PluginError(f'{owner} needs a name of its own, as in: name = "{owner.lower()}".')
    if "," in name or name != name.strip() or name == "all":
        raise PluginError(f"{owner} cannot be named {name!r}: a command line reads commas as lists, and 'all' as all.")

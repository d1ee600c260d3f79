"""Writes docs/api.md from signatures and docstrings. Run it after changing either: python docs/make_api.py"""

import functools
import importlib
import inspect
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jboost
from jboost.boosting.params import FIELDS

PAGE = Path(__file__).with_name("api.md")
MODULES = (
    "jboost",
    "jboost.plot",
    "jboost.dask",
    "jboost.objectives",
    "jboost.metrics",
)  # each gets a section, from its `__all__`
_IN_A_TABLE = ("jboost.objectives", "jboost.metrics")
_BUILT_BY_JBOOST = ("Model", "State")  # their constructors are not for users
_FOR_THE_ENGINE = {
    "Dataset": (
        "changed",
        "check_unchanged",
        "check_values",
        "folder",
        "has_cuts",
        "keys",
        "padded_rows",
        "row_values",
        "summary",
        "schema",
        "table",
        "tree_flatten",
        "tree_unflatten",
    ),
    "Cuts": ("checksum",),
    "Params": ("bins_for", "is_set"),
    "State": ("assemble",),
}

_INTRODUCTION = """# API reference

`python docs/make_api.py` writes this page from the docstrings. `**params` stands for the [hyperparameters](parameters.md)."""


class _Elided:
    def __repr__(self) -> str:
        return "..."


def _public(module: Any) -> dict[str, Any]:
    found = {name: getattr(module, name) for name in module.__all__}
    if module is jboost:
        found |= {name: getattr(jboost, name) for name in jboost._ON_DEMAND}
    names = sorted(found, key=lambda name: name.removesuffix("Regressor"))  # the other estimators refer to it
    return {name: found[name] for name in names if not inspect.ismodule(found[name])}


def _signature(thing: Any) -> str:
    """Without annotations, whose text changes with the version of Python."""
    given = inspect.signature(thing).parameters
    is_full = thing is jboost.Params or FIELDS.keys() <= given.keys()
    kept = [
        own.replace(annotation=own.empty, default=_Elided() if " at 0x" in repr(own.default) else own.default)
        for name, own in given.items()
        if name not in ("self", "cls")
        and not name.startswith("_")
        and not (is_full and (name in FIELDS or own.kind == own.VAR_KEYWORD))
    ]
    return str(inspect.Signature([*kept, inspect.Parameter("params", inspect.Parameter.VAR_KEYWORD)] if is_full else kept))


def _doc(thing: Any) -> str:
    """As Markdown: the entries under "Args:" and the like become a list."""
    text = inspect.cleandoc(thing.__doc__ or "")
    if text.startswith(f"{getattr(thing, '__name__', None)}("):  # made up for a dataclass that has none
        return ""

    def as_list(section: re.Match[str]) -> str:
        entries = re.sub(r"^    ([^:]+):", r"- `\1`:", re.sub(r"\n {8,}", " ", section[2]), flags=re.MULTILINE)
        return ("Attributes:\n\n" if section[1] == "Attributes" else "") + entries

    return re.sub(r"^(Args|Attributes):\n((?:    .*\n?)+)", as_list, text, flags=re.MULTILINE)


def _members(cls: type) -> dict[str, Any]:
    """The public methods and properties that jboost wrote, inherited ones too."""
    found = {}
    for name, member in inspect.getmembers_static(cls):
        is_property = isinstance(member, property | functools.cached_property)
        function = next((getattr(member, part) for part in ("fget", "func", "__func__", "fn") if hasattr(member, part)), member)
        is_own = inspect.isfunction(function) and function.__module__.startswith("jboost")
        is_public = not name.startswith("_") and name not in _FOR_THE_ENGINE.get(cls.__name__, ())
        if is_own and (is_public or (name == "__getitem__" and function.__doc__)):
            found[name + ("" if is_property else _signature(function))] = function
    return found


def _table(heading: str, entries: dict[str, Any]) -> str:
    cells = {name: " ".join(_doc(thing).split()).replace("|", r"\|") for name, thing in entries.items()}
    return "\n".join([f"| {heading} | Meaning |", "| --- | --- |", *(f"| `{name}` | {doc} |" for name, doc in cells.items())])


def _describe_members(cls: type, owners: dict[Any, str]) -> Iterator[str]:
    """`owners` has the class under which each function was described, so that a shared one appears once."""
    members = _members(cls)
    own = {name: member for name, member in members.items() if owners.setdefault(member, cls.__name__) == cls.__name__}
    long = {name: member for name, member in own.items() if "\n- " in _doc(member)}
    if short := {name: member for name, member in own.items() if name not in long}:
        yield _table("Member", short)
    for owner in sorted({owners[member] for member in members.values()} - {cls.__name__}):
        names = [f"`{name.partition('(')[0]}`" for name, member in members.items() if owners[member] == owner]
        yield f"As in [{owner}](#{owner.lower()}): {', '.join(names)}."
    for name, member in long.items():
        yield from (f"#### {cls.__name__}.{name.partition('(')[0]}", f"`{name}`", _doc(member))


def _section(module: Any) -> Iterator[str]:
    yield f"## {module.__name__}"
    yield _doc(module)
    if module.__name__ in _IN_A_TABLE:
        entries = {name + _signature(thing): thing for name, thing in _public(module).items() if thing is not jboost.metric}
        yield _table("Function", entries)
        return
    owners: dict[Any, str] = {}
    for name, thing in _public(module).items():
        yield f"### {name}" if module is jboost else f"### {module.__name__.partition('.')[2]}.{name}"
        if name not in _BUILT_BY_JBOOST:
            yield f"`{name}{_signature(thing)}`"
        yield _doc(thing)
        if inspect.isclass(thing):
            yield from _describe_members(thing, owners)


def render() -> str:
    blocks = [block for name in MODULES for block in _section(importlib.import_module(name))]
    return "\n\n".join(filter(None, [_INTRODUCTION, *blocks])) + "\n"


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8")

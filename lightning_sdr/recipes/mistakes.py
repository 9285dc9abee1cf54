"""Cuts the parser's report, which lists every type that it tried, to one sentence with a hint."""

import re
import sys
from collections.abc import Iterator
from importlib import import_module
from inspect import isclass
from pkgutil import resolve_name

from jsonargparse import ArgumentParser

from lightning_sdr.recipes.errors import suggestion

_WORDS = {
    "int": "an integer",
    "float": "a number",
    "bool": "true or false",
    "str": "text",
    "NoneType": "null",
    **dict.fromkeys(("list", "tuple", "Sequence", "Iterable"), "a list such as [1, 2]"),
}
_NO_CLASS = "Not a valid subclass"
_UNKNOWN = re.compile(
    r"(?:Option '|unrecognized arguments: -*|Group '(.+)' does not accept option ')([^'=+\s]+)"
)
# The class's own report follows, indented further.
_IN_CLASS = re.compile(r"^( *)(?:- )?Problem with given class_path '(.+)':((?:\n\1 .*|\n$)+)", re.M)
_CLASS_PATH = re.compile(r"(?:class_path'?[ =:]+'|a path but |val='(?=[\w.]+\.[A-Z]))(\w[\w.]*)")
_WRONG_TYPE = re.compile(r"Expected a (?:<class '(?:.*\.)?(\w+)'>|typing.Literal\[(.*)\])")


def in_one_line(report: str, parser: ArgumentParser) -> str:
    """Return what `parser` found wrong. An error in a user's module is raised instead."""
    # The parser kept only the text of such an error, and the user needs its traceback.
    for path in {path for path in _CLASS_PATH.findall(report) if "." in path}:
        try:
            import_module(module := path.rpartition(".")[0])
        except ModuleNotFoundError as error:
            if not f"{module}.".startswith(f"{error.name}."):
                raise
            report = report.replace(str(error), f"{error}, so {path} cannot be imported", 1)
    if unknown := _UNKNOWN.match(report):
        key = ".".join(filter(None, unknown.groups()))
        options = [action.dest for action in parser._actions]
        return f"{key} is not an option; {suggestion(key, options, '--help lists the options.')}"
    return " ".join(_about_key(report).split())


def _about_key(report: str, prefix: str = "") -> str:
    """Follow the report to its innermost key, whose parents are in `prefix`."""
    if not (keyed := re.match(r'Parser key "(.+?)".*?:(.*)', report, re.S)):
        return f"{prefix.removesuffix('.')}: {report}" if prefix else report
    key, report = prefix + keyed[1], keyed[2]
    subtype = re.search(r"Subtypes: .*?(?:'|\[)([\w.]+\.\w+)['\]]", report)
    base = subtype[1] if subtype else None
    if inner := _IN_CLASS.search(report):
        return _about_class(key, inner[2], inner[3].strip(), base)
    if named := re.search(r"(?:dot import path string|import path format): (.*)", report):
        known = set(_subclass_names(resolve_name(base))) if base else ()
        hint = suggestion(named[1], known, "it must be a class path such as package.module.Class.")
        return f"{key} cannot be {named[1]!r}; {hint}"
    # For a union, there is a complaint for each of its members.
    complaints = re.findall(r"^ *- (?!a )(.*)", report.partition("Errors:")[2], re.M)
    words = []
    for complaint in complaints or [report.strip()]:
        if kind := _WRONG_TYPE.match(complaint):
            words.append(_WORDS.get(kind[1], f"a {kind[1]}") if kind[1] else f"one of {kind[2]}")
        elif not complaint.startswith(_NO_CLASS):
            return f"{key}: {complaint.removesuffix('.')}."
    if _NO_CLASS in report:
        return _needs_class(key)
    given = report.rpartition(" value: ")[2].partition("\n")[0]
    return f"{key}: expected {', or '.join(dict.fromkeys(words))}, got {given!r}."


def _about_class(key: str, path: str, report: str, base: str | None) -> str:
    if missing := re.match(r"the following arguments are required: ([\w.]+)", report):
        return f"{key}.{missing[1]} is required; add --{key}.{missing[1]} VALUE."
    if absent := re.match(r"module '(.+)' has no attribute '(.+)'", report):
        hint = suggestion(absent[2], dir(sys.modules.get(absent[1])), "check its spelling.")
        return f"{key} cannot be {path}, as {absent[1]} has no {absent[2]!r}; {hint}"
    if not (unknown := _UNKNOWN.match(report)):
        return _about_key(report, f"{key}.")
    cls, parser = resolve_name(path), ArgumentParser()
    add = parser.add_class_arguments if isclass(cls) else parser.add_function_arguments
    names = add(cls, fail_untyped=False)
    if not names and base and cls is resolve_name(base):  # The parser's stand-in for no class.
        return _needs_class(key)
    hint = suggestion(unknown[2], names, f"it takes {', '.join(names) or 'none'}.")
    return f"{path} has no argument {unknown[2]!r}; {hint}"


def _needs_class(key: str) -> str:
    return (
        f"{key} needs a class; add --{key} package.Class, or give it a class_path with the "
        "arguments under init_args."
    )


def _subclass_names(base: type[object]) -> Iterator[str]:
    for cls in base.__subclasses__():
        yield cls.__name__
        yield from _subclass_names(cls)

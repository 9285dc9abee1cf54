"""jsonargparse's nested reports, cut to the one sentence that a user needs."""

import re
from pkgutil import resolve_name

from jsonargparse import ArgumentParser

from lightning_sdr.recipes.errors import suggestion

_UNKNOWN_OPTION = re.compile(
    r"unrecognized arguments: -*([^=\s]+)|Option '(.+?)' is not accepted"
    r"|Group '(.+?)' does not accept option '(.+?)'"
)
_TYPE_WORDS = {"int": "an integer", "float": "a number", "bool": "true or false", "str": "text"}


def one_sentence(report: str, parser: ArgumentParser) -> str:
    keys = re.findall(r'Parser key "(.+?)"', report)
    classes = re.findall(r"given class_path '(.+?)'", report)
    if unknown := _UNKNOWN_OPTION.search(report):
        name = ".".join(filter(None, unknown.groups()))
        if not classes:
            hint = suggestion(name, list(parser.get_defaults().keys()), "--help lists the options.")
            return f"{name} is not an option; {hint}"
        options = _arguments_of(classes[-1])
        hint = suggestion(name, options, f"it takes {', '.join(options) or 'none'}.")
        return f"{classes[-1]} has no argument {name!r}; {hint}"
    if required := re.search(r"arguments are required: ([\w.]+)", report):
        key = ".".join([*keys, required[1]])
        return f"{key} is required; add --{key} VALUE."
    if valueless := re.search(r"argument (?:-\w/)?(--[\w.]+).*expected one argument", report):
        return f"{valueless[1]} needs a value."

    key = ".".join(keys)
    # Behind this line come the complaints of the alternatives that were never meant.
    innermost = report.rsplit('Parser key "', 1)[-1].split("Given value type")[0]
    innermost = innermost.split("Got value:")[0]
    value = re.search(r"(?:Got|Given) value: (.*)", report)
    if problem := re.search(r"given class_path '(.+?)':\s+(.*)", innermost):
        return f"{key} cannot be {problem[1]}: {problem[2].rstrip('.')}."
    if bare := re.search(r"Expected a dot import path string: (.*)", innermost):
        return f"{key} must be a class path such as package.module.Class, got {bare[1]!r}."
    if base := re.search(r"does not correspond to a subclass of (\w+)", innermost):
        return f"{key} must name a subclass of {base[1]}."
    if (base := re.search(r"Not a valid subclass of (\w+)", innermost)) and "init_args" in report:
        return f"{key} needs a class_path that names a subclass of {base[1]}."
    expected = re.findall(r"Expected an? (?!path)(.+?)\.? ?$", innermost, re.MULTILINE)
    if value and set(expected) - {"<class 'NoneType'>"}:
        allowed = ", or ".join(dict.fromkeys(map(_type_in_words, expected)))
        return f"{key} must be {allowed}, got {value[1]!r}."
    return " ".join(report.split())


def _arguments_of(class_path: str) -> list[str]:
    parser = ArgumentParser()
    return list(parser.add_class_arguments(resolve_name(class_path), fail_untyped=False))


def _type_in_words(annotation: str) -> str:
    if choices := re.fullmatch(r"(?:typing\.)?Literal\[(.*)\]", annotation):
        return f"one of {choices[1]}"
    name = re.sub(r"<class '(?:.*\.)?(\w+)'>", r"\1", annotation)
    if name.startswith(("Sequence", "list", "tuple")):
        return "a list such as [1, 2]"
    return "null" if name == "NoneType" else _TYPE_WORDS.get(name, f"a {name}")

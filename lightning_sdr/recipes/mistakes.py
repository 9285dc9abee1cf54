"""Once the parser has turned down some settings, finds the wrong one and says why in a sentence.

The parser's own report lists every type that it tried, over dozens of lines.
"""

from argparse import ArgumentError
from collections.abc import Iterator, Sequence
from importlib import import_module
from inspect import Parameter, isclass, signature
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin

import yaml
from jsonargparse import ArgumentParser

from lightning_sdr._errors import RefusalError
from lightning_sdr.recipes.errors import suggestion
from lightning_sdr.recipes.files import Config, parse_config
from lightning_sdr.recipes.flags import split_arguments

_WORDS = {
    int: "an integer",
    float: "a number",
    bool: "true or false",
    str: "text",
    NoneType: "null",
}
_PLAIN_MODULES = ("builtins", "datetime", "pathlib", "typing")
_UNCHECKED_KEYS = ("prior_init_args", "dict_kwargs")


def find_mistake(given: Sequence[str] | Config, parser: ArgumentParser) -> str | None:
    options = _Options(parser)
    try:
        for key, value in given.items() if isinstance(given, dict) else _settings(given):
            options.check(key, value)
        options.check_required()
    except RefusalError as error:
        return str(error)
    return None


def _settings(args: Sequence[str]) -> Iterator[tuple[str, Any]]:
    for flag, value in split_arguments(args)[1]:
        if flag == "--config":
            yield from parse_config(value or "").items()
        else:
            key = flag.lstrip("-").removesuffix("+").partition(":")[0]
            yield key, ... if value is None else _flag_value(value)


def _flag_value(text: str) -> Any:
    try:
        return yaml.safe_load(text) if text.startswith(("{", "[")) else text
    except yaml.YAMLError:
        return text


class _Options:
    """The options of the command, or of the class `class_path` that was chosen for `prefix`."""

    def __init__(
        self,
        parser: ArgumentParser,
        prefix: str = "",
        class_path: str | None = None,
        required: Sequence[str] = (),
    ) -> None:
        self._prefix, self._class_path, self._required = prefix, class_path, required
        typed = [action for action in parser._actions if hasattr(action, "_typehint")]
        self._hints = {action.dest: vars(action)["_typehint"] for action in typed}
        self._chosen: dict[str, _Options] = {}
        self._given: set[str] = set()

    def check(self, key: str, value: Any) -> None:
        name = next((name for name in self._hints if f"{key}.".startswith(f"{name}.")), None)
        if name is None:
            self._check_group(key, value)
            return
        self._given.add(name)
        if value is ...:
            raise RefusalError(f"--{self._prefix}{key} needs a value.")
        if key != name:
            value = {key.removeprefix(f"{name}."): value}
        if isinstance(value, str) and (value == "???" or "${" in value):
            return  # It is filled in later.
        hint = self._hints[name]
        if bases := _base_classes(hint):
            for one in value if isinstance(value, list) else [value]:
                if isinstance(one, dict):
                    self._check_object(name, bases, one)
                elif isinstance(one, str) and not _accepts(_plain_part(hint), one):
                    self._check_object(name, bases, {"class_path": one})
        elif not _accepts(hint, value):
            raise RefusalError(f"{self._prefix}{name} must be {_in_words(hint)}, got {value!r}.")

    def _check_group(self, key: str, value: Any) -> None:
        if any(name.startswith(f"{key}.") for name in self._hints):
            for inner, item in value.items() if isinstance(value, dict) else ():
                self.check(f"{key}.{inner}", item)
        elif self._class_path is None:
            hint = suggestion(str(key), self._hints, "--help lists the options.")
            raise RefusalError(f"{key} is not an option; {hint}")
        else:
            hint = suggestion(
                str(key), self._hints, f"it takes {', '.join(self._hints) or 'none'}."
            )
            raise RefusalError(f"{self._class_path} has no argument {key!r}; {hint}")

    def _check_object(self, name: str, bases: tuple[type, ...], spec: Config) -> None:
        key, spec = self._prefix + name, dict(spec)
        if class_path := spec.pop("class_path", None):
            chosen = _options_of(_find_class(key, str(class_path), bases), key, class_path)
            chosen._given = self._chosen[name]._given if name in self._chosen else set()
            self._chosen[name] = chosen
        if name not in self._chosen:
            raise RefusalError(
                f"{key} needs a class_path that names a subclass of {bases[0].__name__}."
            )
        arguments = spec.pop("init_args", None)
        for inner, value in (spec | (arguments if isinstance(arguments, dict) else {})).items():
            if not str(inner).startswith(_UNCHECKED_KEYS):
                self._chosen[name].check(str(inner).removeprefix("init_args."), value)

    def check_required(self) -> None:
        if missing := sorted(set(self._required) - self._given):
            key = self._prefix + missing[0]
            raise RefusalError(f"{key} is required; add --{key} VALUE.")
        for options in self._chosen.values():
            options.check_required()


def _options_of(cls: Any, key: str, class_path: str) -> _Options:
    parser = ArgumentParser()
    add = parser.add_class_arguments if isclass(cls) else parser.add_function_arguments
    names, own = add(cls, fail_untyped=False), signature(cls).parameters
    required = [name for name in names if name in own and own[name].default is Parameter.empty]
    return _Options(parser, f"{key}.", class_path, required)


def _find_class(key: str, path: str, bases: tuple[type, ...]) -> Any:
    """An error inside a user's module is let through, with its traceback."""
    module, _, name = path.rpartition(".")
    if not module:
        found = next((cls for cls in _subclasses(bases) if cls.__name__ == name), None)
    elif not all(part.isidentifier() for part in path.split(".")):
        found = None
    else:
        try:
            found = getattr(import_module(module), name, None)
        except ModuleNotFoundError as error:
            if not f"{module}.".startswith(f"{error.name}."):
                raise
            raise RefusalError(f"{key} cannot be {path}: {error}.") from None
        if found is None:
            hint = suggestion(name, dir(import_module(module)), "check its spelling.")
            raise RefusalError(f"{key} cannot be {path}, as {module} has no {name!r}; {hint}")
    if found is None:
        raise RefusalError(
            f"{key} must be a class path such as package.module.Class, got {path!r}."
        )
    if not callable(found) or (isclass(found) and not issubclass(found, bases)):
        raise RefusalError(f"{key} must name a subclass of {bases[0].__name__}.")
    return found


def _subclasses(classes: Sequence[type]) -> Iterator[type]:
    for cls in classes:
        yield cls
        yield from _subclasses(cls.__subclasses__())


def _alternatives(hint: Any) -> tuple[Any, ...]:
    return get_args(hint) if get_origin(hint) in (Union, UnionType) else (hint,)


def _base_classes(hint: Any) -> tuple[type, ...]:
    """Return the classes in `hint` whose instances are given by a class path."""
    if get_origin(hint):
        return tuple(base for inner in get_args(hint) for base in _base_classes(inner))
    return (hint,) if isclass(hint) and not hint.__module__.startswith(_PLAIN_MODULES) else ()


def _plain_part(hint: Any) -> Any:
    return Union[None, *(one for one in _alternatives(hint) if not _base_classes(one))]


def _accepts(hint: Any, value: Any) -> bool:
    parser = ArgumentParser(exit_on_error=False, parser_mode="omegaconf+")
    parser.add_argument("--value", type=hint)
    try:
        parser.parse_object({"value": value})
    except ArgumentError:
        return False
    return True


def _in_words(hint: Any) -> str:
    def word(one: Any) -> str:
        if get_origin(one) is Literal:
            return f"one of {', '.join(map(repr, get_args(one)))}"
        if get_origin(one) in (Sequence, list, tuple):
            return "a list such as [1, 2]"
        return _WORDS.get(one, f"a {getattr(one, '__name__', one)}")

    return ", or ".join(dict.fromkeys(map(word, _alternatives(hint))))

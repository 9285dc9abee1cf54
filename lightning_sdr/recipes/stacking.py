"""Stacking configs, overlays and flags, in order, into arguments for the parser."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lightning_sdr._errors import RefusalError
from lightning_sdr.recipes.errors import suggestion
from lightning_sdr.recipes.files import Config, dump_config, model_class, parse_config, read_config
from lightning_sdr.recipes.flags import as_argument, split_arguments
from lightning_sdr.recipes.packaged import PRETRAINED, overlay_names, packaged_paths
from lightning_sdr.recipes.yaml_limits import check_flag_size

# Each method's key, and an overlay that switches it on.
METHOD_KEYS = {
    "sdr": "sdr",
    "evolutional_dropout": "evolutional-dropout",
    "weight_noise": "rounding",
}
_SUBCOMMANDS = ("fit", "validate", "test", "predict")
_RULE_OVERLAYS = ("rounding", "analog")
NO_RULE = "weight_noise needs a rule first: --config rounding, or --weight_noise.rule CLASS."
_OTHER_CADENCE = {"updates_per_epoch": "every_n_steps", "every_n_steps": "updates_per_epoch"}


@dataclass(frozen=True)
class Description:
    """What a stack of configs says about itself, beside what it trains."""

    name: str
    compare: Config


def describe(args: Sequence[str]) -> Description:
    stack = Stack(args)
    name = re.sub(r"[^\w.-]+", "-", "-".join(stack.names)).strip(".-")[:100] or "run"
    return Description(name, stack.extras["compare"])


def is_ours(class_path: str | None) -> bool:
    return str(class_path).startswith("lightning_sdr.")


class Stack:
    """Command-line arguments, with each `--config` read and each overlay expanded."""

    def __init__(self, args: Sequence[str]) -> None:
        self.names: list[str] = []
        self.extras: dict[str, Config] = {"overlays": {}, "compare": {}}
        # A method is on while it has an entry here, so `sdr: null` forgets earlier settings too.
        self.methods: dict[str, list[str]] = {}
        words, flags = split_arguments(args)
        if words:
            meant = f"--{words[0]}" if "=" in words[0] else f"--config {words[0]}"
            raise RefusalError(f"Unexpected argument {words[0]!r}; did you mean {meant}?")
        self.short_flags = {flag.replace(".init_args", "") for flag, _ in flags}
        # Those, and the flags that the configs' settings of methods, model and data stand for.
        self.stated = set(self.short_flags)
        # The keys at the top of the configs and flags.
        self.keys: set[str] = set()
        self._common: list[str] = []
        self._classes: dict[str, str] = {}
        self._recipe: str | None = None
        self._overlays: list[str] = []
        for flag, value in flags:
            if flag in ("--config", "-c"):
                self._add_config(value)
            else:
                self._add_flag(flag, value)

    @property
    def _model(self) -> str | None:
        return self._classes.get("model")

    def parser_args(self) -> list[str]:
        return self._common + [arg for args in self.methods.values() for arg in args]

    def suited_overlays(self) -> list[str]:
        listed = list(self.extras["overlays"])
        if "sdr" in listed:
            listed += [name for name in _RULE_OVERLAYS if name not in listed]
        if listed and is_ours(self._model):
            return listed
        generic = {name: read_config(packaged_paths()[name]) for name in overlay_names()}
        return listed + [
            name
            for name, config in generic.items()
            if name not in listed and config and ("model" not in config or is_ours(self._model))
        ]

    def _add_config(self, value: str | None) -> None:
        if not value:
            raise RefusalError("--config needs a packaged config's name or a YAML file's path.")
        if value.startswith("{"):
            self._add_mapping(parse_config(value), value)
            return
        if value in self.extras["overlays"]:
            self._add_overlay(value)
            return
        path = _find(value)
        config = read_config(path)
        if path.stem in overlay_names() and config == read_config(packaged_paths()[path.stem]):
            self._add_overlay(path.stem)
            return
        if not config:
            raise RefusalError(f"The config {value} is empty.")
        if config.get("overlays") and model_class(config):
            if self._recipe:
                raise RefusalError(f"{self._recipe} and {value} are both recipes; give only one.")
            self._recipe = value
        if self._overlays and (config.get("overlays") or (model_class(config) and not self._model)):
            overlay = self._overlays[-1]
            raise RefusalError(f"The overlay {overlay} must come after its recipe, {value}.")
        saved_run = path.name == "config.yaml" and path.absolute().parent.match("version_*")
        self.names.append(path.absolute().parents[1].name if saved_run else path.stem)
        self._add_mapping(config, value)

    def _add_overlay(self, name: str) -> None:
        if name != PRETRAINED or self._model:
            self._check_suited(name)
        if name in _RULE_OVERLAYS and set(_RULE_OVERLAYS) <= {name, *self._overlays}:
            raise RefusalError("rounding and analog both set weight_noise.rule; give only one.")
        self.names.append(name)
        if name in overlay_names():
            config = read_config(packaged_paths()[name])
            if "--data.root" in self.short_flags:
                config.get("data", {}).get("init_args", {}).pop("root", None)
            self._add_mapping(config, name)
        earlier = []
        if name == PRETRAINED:
            # The overlays before it took values that were meant for another model.
            self._recipe, earlier = self._recipe or name, self._overlays
        for overlay in (*earlier, name):
            section = self.extras["overlays"].get(overlay)
            source = self._recipe or "the config"
            self._add_mapping(_mapping(section, f"overlays.{overlay}", source), overlay)
        self._overlays.append(name)

    def _check_suited(self, name: str) -> None:
        if name in self.extras["overlays"] or name in (suited := self.suited_overlays()):
            return
        if self._model is None:
            raise RefusalError(f"The overlay {name} must come after its recipe.")
        if self._recipe and is_ours(self._model):
            raise RefusalError(
                f"The overlay {name} does not suit {self._recipe}, which takes {', '.join(suited)}."
            )
        raise RefusalError(
            f"The overlay {name} does not know which arguments of {self._model} to set; "
            f"give them in your config under `overlays: {{{name}: ...}}`."
        )

    def _add_mapping(self, config: Config, source: str) -> None:
        # A LightningCLI with subcommands may have its settings under their names.
        sections = {key: config.pop(key, None) for key in _SUBCOMMANDS}
        for key in ("model", "data"):
            section = config.get(key)
            self._note_class(
                key, section.get("class_path") if isinstance(section, dict) else section
            )
        for key, merged in self.extras.items():
            merged.update(_mapping(config.pop(key, None), key, source))
        for key in METHOD_KEYS:
            if key in config:
                self._add_method(key, config.pop(key), source)
        if config.get("weights_only") in (None, True):
            config.pop("weights_only", None)  # LightningCLI saves it; here it is always true.
        # A heading whose lines are all commented out reads as null.
        if trainer := _mapping(config.pop("trainer", None), "trainer", source):
            config["trainer"] = trainer
        for key in ("model", "data"):
            if not isinstance(config.get(key), str):
                section = _mapping(config.get(key), key, source)
                if "init_args" in section:
                    section = _mapping(section["init_args"], "init_args", source)
                    config[key]["init_args"] = section
                self.stated |= {f"--{key}.{name}" for name in section}
        if config:
            self.keys |= config.keys()
            self._common.append(f"--config={dump_config(config)}")
        if sections["fit"]:
            self._add_mapping(_mapping(sections["fit"], "fit", source), source)

    def _note_class(self, key: str, class_path: Any) -> None:
        if not isinstance(class_path, str) or class_path == self._classes.get(key):
            return
        if key in self.keys and key not in self._classes:
            # The parser needs a class before its arguments, which `LightningCLI(Net)` saves alone.
            self._common.insert(0, f"--{key}={class_path}")
        self._classes[key] = class_path
        if key == "model" and re.fullmatch(r"(lightning_sdr\..*)?LitPretrained", class_path):
            # Wherever it is named, as in a saved config, it needs the values for trained weights.
            self.extras["overlays"] |= read_config(packaged_paths()[PRETRAINED])["overlays"]

    def _add_method(self, key: str, settings: Any, source: str) -> None:
        if settings is None or settings is False:
            self.methods.pop(key, None)
            return
        settings = _mapping(None if settings is True else settings, key, source)
        for cadence, other in _OTHER_CADENCE.items():
            if settings.get(cadence) is not None:
                settings.setdefault(other, None)
        self.stated |= {f"--{key}.{name}" for name in settings}
        args = self.methods.setdefault(key, [])
        if settings:
            args.append(f"--config={dump_config({key: settings})}")

    def _add_flag(self, flag: str, value: str | None) -> None:
        key, _, option = flag.removeprefix("--").partition(".")
        check_flag_size(flag, value)
        argument = as_argument(flag, value)
        if key == "print_config":
            raise RefusalError("--print_config takes no value, and always prints everything.")
        if value is None and option and not option.endswith("help"):
            raise RefusalError(f"{flag} needs a value.")
        if key not in METHOD_KEYS:
            if key in ("model", "data") and option in ("", "class_path"):
                self._note_class(key, _class_in(value))
            self.keys.add(key)
            self._common.append(argument)
        elif not option:
            if value is None:
                raise RefusalError(
                    f"{flag} needs a value; did you mean --config {METHOD_KEYS[key]}?"
                )
            self._add_mapping(parse_config(f"{key}: {value}"), flag)
        else:
            if key not in self.methods:
                self._check_suited(METHOD_KEYS[key])
            args = self.methods.setdefault(key, [])
            if option.startswith("rule.") and not (args or option.endswith(("class_path", "help"))):
                raise RefusalError(NO_RULE)
            other = f"--{key}.{_OTHER_CADENCE.get(option)}"
            # Two cadence flags contradict each other, which the callback reports.
            if option in _OTHER_CADENCE and value != "null" and other not in self.short_flags:
                args.append(f"{other}=null")
            args.append(argument)


def _class_in(value: str | None) -> Any:
    """A flag for the model or the data holds a class's path, or a mapping that may name one."""
    return parse_config(value).get("class_path") if str(value).startswith("{") and value else value


def _find(value: str) -> Path:
    path = packaged_paths().get(value, Path(value).expanduser())
    if path.exists():
        return path
    hint = suggestion(path.stem, packaged_paths(), "`lightning-sdr configs` lists the names.")
    if path.suffix:
        hint = suggestion(str(path), list(map(str, path.parent.glob("*.y*ml"))), hint)
    raise RefusalError(f"{value!r} is neither a packaged config nor a file; {hint}")


def _mapping(value: Any, key: str, source: str) -> Config:
    if value is None or isinstance(value, dict):
        return dict(value or {})
    raise RefusalError(f"{key} in {source} must hold `key: value` lines, got {value!r}.")

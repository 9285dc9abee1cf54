"""`lightning-sdr compare`."""

import argparse
import inspect
import re
from collections.abc import Sequence
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from lightning_sdr._errors import RefusalError
from lightning_sdr.experiments.options import FILE_KEYS, FLAGS, SWITCHES, Options

# How argparse reads the options that are neither one word of text nor a switch.
_READING: dict[str, dict[str, Any]] = {
    "arms": {"nargs": "+", "metavar": "NAME"},
    "resume": {"metavar": "FOLDER"},
    "mode": {"choices": ("min", "max")},
    "negligible": {"type": float, "metavar": "SIZE"},
    "grid": {"nargs": "+", "action": "extend", "metavar": "KEY=A,B"},
    "weight_noise": {"nargs": "+", "type": float, "metavar": "SIZE"},
    "slurm": {"nargs": "*", "metavar": "KEY=VALUE"},
    **{name: {"nargs": "+", "type": int, "metavar": "N"} for name in ("seeds", "titrate", "bits")},
    **{
        name: {"type": int, "metavar": "N"}
        for name in ("tuning_seeds", "group_size", "noise_draws", "jobs", "threads")
    },
    **{name: {"action": argparse.BooleanOptionalAction} for name in SWITCHES},
}


def _parser() -> argparse.ArgumentParser:
    only_flags = sorted(set(FLAGS) - set(FILE_KEYS))
    parser = argparse.ArgumentParser(
        prog="lightning-sdr compare",
        usage="%(prog)s --config RECIPE [--config OVERLAY ...] [--KEY VALUE ...] [options]",
        description="Train each method beside a control with no noise, and say which one to use. "
        "Configs and dotted flags are those of `fit`, and apply to every arm. A config's "
        f"`compare:` section can hold any option but {', '.join(only_flags)}.",
        allow_abbrev=False,
        exit_on_error=False,
        argument_default=argparse.SUPPRESS,
    )
    about = dict(re.findall(r"^ {4}(\w+): (.*(?:\n {8}.*)*)", inspect.getdoc(Options) or "", re.M))
    for name in FLAGS:
        default = f" Default: {usual}." if (usual := getattr(Options, name)) else ""
        parser.add_argument(
            f"--{name}", help=about.get(name, "") + default, **_READING.get(name, {})
        )
    parser.add_argument(
        "--print_config", action="store_true", help="Print the complete config, and train nothing."
    )
    return parser


def _pairs(flag: str, form: str, entries: list[str]) -> dict[str, str]:
    pairs = {}
    for entry in entries:
        key, _, pairs[key] = entry.partition("=")
        if not pairs[key]:
            raise RefusalError(f"{flag} takes {form}, got {entry!r}.")
    return pairs


def _value(text: str) -> Any:
    from lightning_sdr.recipes.files import parse_config  # Not needed for --help.

    return parse_config(f"value: {text}")["value"]


def _arms(words: list[str]) -> Any:
    if words[0].lstrip().startswith("{"):
        return _value(" ".join(words))
    return [name for names in words for name in names.split(",") if name]


def _grid(entries: list[str]) -> dict[str, Any]:
    grid = {}
    for key, values in _pairs("--grid", "KEY=A,B such as model.dropout=0.1,0.3", entries).items():
        bracketed = values.startswith("[") and values.count("[") == 1
        grid[key] = _value(values if bracketed else f"[{values}]")
    return grid


def _slurm(entries: list[str]) -> dict[str, Any]:
    pairs = _pairs("--slurm", "KEY=VALUE such as partition=gpu", entries)
    # Names stay text: a partition may be called `off`, and YAML reads 1:30:00 as a number.
    return {
        key.replace("-", "_"): _value(text)
        if text.isdecimal() or text.startswith(("{", "[")) or text in ("true", "false")
        else text
        for key, text in pairs.items()
    }


def _refuse_misspelt_options(words: list[str]) -> None:
    """The configs' parser gets these words next, and could suggest only its own options."""
    for flag in (word.partition("=")[0] for word in words if word.startswith("--")):
        near = get_close_matches(flag[2:], [*FLAGS, "print_config"], 1, 0.8)
        if near and "." not in flag and flag != "--model":  # It is close to --mode.
            raise RefusalError(f"{flag} is not an option; did you mean --{near[0]}?")


def _split(argv: Sequence[str]) -> tuple[dict[str, Any], list[str]]:
    """Return the comparison's options, and the words that are left for the configs' parser."""
    try:
        parsed, config = _parser().parse_known_args(argv)
    except argparse.ArgumentError as error:
        raise RefusalError(f"{error}.") from None
    _refuse_misspelt_options(config)
    return vars(parsed), config


def _without_resume(argv: Sequence[str]) -> list[str]:
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--resume")
    return parser.parse_known_args(argv)[1]


def main(argv: Sequence[str]) -> None:
    options, config = _split(argv)
    arguments = _without_resume(argv)
    flags = {word.partition("=")[0] for word in config}
    if "resume" in options and flags.isdisjoint(("--config", "-c", "--model", "--data")):
        from lightning_sdr.experiments.run.folder import read_mark

        earlier = read_mark(Path(options["resume"]).expanduser()).arguments
        options, config = _split([*earlier, *argv])
        arguments = earlier + arguments
    if len(options.get("seeds", ())) == 1:
        options["seeds"] = options["seeds"][0]
    for name, read in (("arms", _arms), ("grid", _grid), ("slurm", _slurm)):
        if name in options:
            options[name] = read(options[name])
    options["config"] = ["--config" if word == "-c" else word for word in config]
    # Imported only now, so that --help need not wait for torch.
    if options.pop("print_config", False):
        from lightning_sdr.experiments.plan.configs import complete_config
        from lightning_sdr.recipes.files import dump_config

        print(dump_config(complete_config(options)), end="")
    else:
        from lightning_sdr.experiments.comparison import carry_out

        carry_out(options, arguments)

"""The `lightning-sdr` command. Not public: only the command itself is."""

import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.metadata import version

from lightning_sdr.recipes.errors import ConfigError, is_bad_input, suggestion

_TRAINER_COMMANDS = {
    "fit": "Train a model, test it, and save the run.",
    "validate": "Score a checkpoint on the validation data.",
    "test": "Score a checkpoint on the test data.",
    "predict": "Save a checkpoint's predictions.",
}
# Each is a module here with its own `main`, imported on demand to keep matplotlib out of `fit`.
_MODULE_COMMANDS = {
    "compare": "Train each method beside a no-noise control, and say which helps.",
    "plot": "Draw the curves of one run.",
    "configs": "List the packaged recipes and overlays.",
}
_COMMANDS = _TRAINER_COMMANDS | _MODULE_COMMANDS


def main(argv: Sequence[str] | None = None) -> None:
    """Run a subcommand. Bad input ends in one line and exit status 2; bugs keep their traceback."""
    try:
        _dispatch(list(sys.argv[1:] if argv is None else argv))
    except Exception as error:
        if not is_bad_input(error):
            raise
        print("error:", *str(error).splitlines(), file=sys.stderr)
        raise SystemExit(2) from None


def _dispatch(argv: list[str]) -> None:
    command, *args = argv or ["--help"]
    if command in ("-h", "--help"):
        print(_usage())
    elif command == "--version":
        print(version("lightning-sdr"))
    elif command in _TRAINER_COMMANDS:
        import_module("lightning_sdr.cli.training").main(command, args)
    elif command in _MODULE_COMMANDS:
        if status := import_module(f"lightning_sdr.cli.{command}").main(args):
            raise SystemExit(status)
    else:
        hint = suggestion(command, _COMMANDS, f"start with one of {', '.join(_COMMANDS)}.")
        raise ConfigError(f"{command!r} is not a command; {hint}")


def _usage() -> str:
    rows = "\n".join(f"  {name:<9} {text}" for name, text in _COMMANDS.items())
    return (
        f"usage: lightning-sdr COMMAND [--help] ...\n\n{rows}\n\n"
        "Start with: lightning-sdr fit --config quickstart --config sdr"
    )

"""The `lightning-sdr` command. Not public: only the command itself is."""

import gc
import sys
from collections.abc import Sequence
from importlib import import_module

from lightning_sdr._errors import RefusalError
from lightning_sdr.cli.failures import reporting_failures
from lightning_sdr.cli.parsers import export_parser, predict_parser
from lightning_sdr.recipes.errors import suggestion

# Each is a module here with its own `main`, imported on demand to keep torch out of `--help`.
_COMMANDS = {
    "fit": "Train a model, test it, and save the run.",
    "validate": "Score a run on the validation data.",
    "test": "Score a run on the test data.",
    "predict": "Label new images with a run's model.",
    "export": "Save a run's model as an ONNX file or a torch.export program.",
    "compare": "Train each method beside a no-noise control, and say which helps.",
    "plot": "Draw a run's curves, or a comparison's report again.",
    "configs": "List the packaged recipes and overlays.",
}
_QUICK_HELP = {"predict": predict_parser, "export": export_parser}


def main(argv: Sequence[str] | None = None) -> None:
    """Run a subcommand. Bad input ends in one line and exit status 2; bugs keep their traceback."""
    was_distributed = _is_distributed()
    with reporting_failures():
        _dispatch(list(sys.argv[1:] if argv is None else argv))
    if _is_distributed() and not was_distributed:
        # Gloo's threads can abort a process that exits beside them, and torchrun then kills the
        # others. They end with the group, once the finished run no longer refers to it.
        gc.collect()
        sys.modules["torch.distributed"].destroy_process_group()


def _is_distributed() -> bool:
    distributed = sys.modules.get("torch.distributed")
    return bool(distributed and distributed.is_available() and distributed.is_initialized())


def _dispatch(argv: list[str]) -> None:
    command, *args = argv or ["--help"]
    if command in ("-h", "--help"):
        print(_usage())
    elif command == "--version":
        print(import_module("importlib.metadata").version("lightning-sdr"))
    elif command in _QUICK_HELP and {"-h", "--help"} & set(args):
        _QUICK_HELP[command]().parse_args(["--help"])
    elif command in ("validate", "test"):
        import_module("lightning_sdr.cli.evaluate").main(command, args)
    elif command in _COMMANDS:
        if status := import_module(f"lightning_sdr.cli.{command}").main(args):
            raise SystemExit(status)
    else:
        hint = suggestion(command, _COMMANDS, f"start with one of {', '.join(_COMMANDS)}.")
        raise RefusalError(f"{command!r} is not a command; {hint}")


def _usage() -> str:
    rows = "\n".join(f"  {name:<9} {text}" for name, text in _COMMANDS.items())
    return (
        f"usage: lightning-sdr COMMAND [--help] ...\n\n{rows}\n\n"
        "Start with: lightning-sdr fit --config quickstart --config evolutional-dropout"
    )

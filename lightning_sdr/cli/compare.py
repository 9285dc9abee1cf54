"""`lightning-sdr compare`."""

import argparse
from collections.abc import Sequence
from typing import Any

from lightning_sdr.experiments import compare
from lightning_sdr.recipes.files import parse_config


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="lightning-sdr compare",
        usage="%(prog)s --config RECIPE [--config OVERLAY ...] [--KEY VALUE ...] [options]",
        description="Train each method beside a control with no noise, and say which ones help. "
        "Configs and dotted flags are those of `fit`, and apply to every arm. A config's "
        "`compare:` section can hold any option but --output, --jobs and --quiet.",
        allow_abbrev=False,
        exit_on_error=False,
        argument_default=argparse.SUPPRESS,
    )
    add, switch = parser.add_argument, argparse.BooleanOptionalAction
    add("--arms", nargs="+", metavar="NAME", help="overlays to set beside the control; a+b stacks")
    add("--baseline", metavar="ARM", help="the arm to judge against (default: the first)")
    add("--metric", help="the main metric, without val/ or test/ (default: accuracy)")
    add("--mode", choices=("min", "max"), help="which way is better, if the name does not tell")
    add("--seeds", nargs="+", type=int, metavar="N", help="how many (default: 5), or which")
    add(
        "--grid", nargs="+", action="extend", metavar="KEY=A,B", help="values to tune each arm over"
    )
    add("--tuning_seeds", type=int, metavar="N", help="seeds that try every setting (default: 1)")
    add("--titrate", nargs="+", type=int, metavar="EPOCHS", help="shorter run lengths to try")
    add("--bits", nargs="+", type=int, help="also score with weights rounded to these widths")
    add("--weight_noise", nargs="+", type=float, metavar="SIZE", help="also score under such noise")
    add("--noise_draws", type=int, metavar="N", help="draws of that noise a run (default: 3)")
    add("--early_stopping", action=switch, help="also score the weights that validated best")
    add("--validation_only", action=switch, help="judge on validation data; never read test data")
    add("--name", help="names the results' folder (default: the configs' names)")
    add("--output", metavar="DIR", help="where runs and results go (default: comparisons)")
    add("--jobs", type=int, metavar="N", help="runs to train at once, one device each (default: 1)")
    add("--quiet", action="store_true", help="print nothing")
    return parser


def _grid(entries: list[str]) -> dict[str, Any]:
    grid = {}
    for entry in entries:
        key, _, values = entry.partition("=")
        if not values:
            raise ValueError(f"--grid takes KEY=A,B such as model.dropout=0.1,0.3, got {entry!r}.")
        if values.startswith("[") and values.count("[") == 1:
            values = values.strip("[]")
        grid[key] = parse_config(f"values: [{values}]")["values"]
    return grid


def main(argv: Sequence[str]) -> None:
    try:
        parsed, config = _parser().parse_known_args(argv)
    except argparse.ArgumentError as error:
        raise ValueError(f"{error}.") from None
    options = vars(parsed)
    if len(options.get("seeds", ())) == 1:
        options["seeds"] = options["seeds"][0]
    if "arms" in options:
        options["arms"] = [name for names in options["arms"] for name in names.split(",") if name]
    if "grid" in options:
        options["grid"] = _grid(options["grid"])
    compare(["--config" if word == "-c" else word for word in config], **options)

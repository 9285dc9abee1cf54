"""LightningCLI's parser with our keys, and its complaints cut to one sentence."""

import sys
from argparse import ArgumentError
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, reduce
from operator import call, or_
from pathlib import Path
from typing import Any, get_args

from jsonargparse import Namespace
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch import LightningDataModule, LightningModule, Trainer
from lightning.pytorch.cli import LightningArgumentParser
from omegaconf.errors import OmegaConfBaseException

import lightning_sdr
from lightning_sdr._errors import RefusalError
from lightning_sdr.callbacks.evolutional_dropout import EvolutionalDropoutCallback
from lightning_sdr.callbacks.stochastic_delta_rule import StochasticDeltaRule
from lightning_sdr.callbacks.weight_noise import WeightNoiseCallback
from lightning_sdr.noise.rules.base import NoiseRule
from lightning_sdr.recipes.mistakes import in_one_line

METHODS = {
    "sdr": StochasticDeltaRule,
    "evolutional_dropout": EvolutionalDropoutCallback,
    "weight_noise": WeightNoiseCallback,
}


def _read_whole_numbers_as_counts(parser: LightningArgumentParser) -> None:
    """Try int before float: to the Trainer, 1 is one batch and 1.0 is all of them.

    `typing` caches equal unions, so the order in Lightning's hints depends on earlier imports.
    """
    for action in parser._actions:
        kinds = get_args(getattr(action, "_typehint", None))
        if int in kinds and float in kinds:
            ordered = sorted(kinds, key=lambda kind: kind is not int)
            action._typehint = reduce(or_, ordered)  # type: ignore[attr-defined]


@cache
def _parser() -> LightningArgumentParser:
    parser = LightningArgumentParser(
        prog="lightning-sdr {fit,validate,test}",
        usage="%(prog)s --config RECIPE [--config OVERLAY ...] [--KEY VALUE ...]",
        description="Later configs and flags win. --print_config prints the result and exits. "
        "validate and test also take a run's folder in place of --config and --ckpt_path.",
        parser_mode="omegaconf+",
        exit_on_error=False,
        allow_abbrev=False,
    )
    parser.add_argument(
        "-c", "--config", action="config", help="A packaged config's name, or a YAML file."
    )
    parser.add_argument("--ckpt_path", type=str | None, help="A checkpoint to resume or evaluate.")
    parser.add_argument(
        "--start_from",
        type=str | None,
        help="For fit: a run or checkpoint whose weights a new run starts from. Given first, it "
        "also stands for that run's config.",
    )
    parser.add_argument(
        "--seed_everything", type=bool | int, default=0, help="The run's seed, or false for none."
    )
    parser.add_lightning_class_args(Trainer, "trainer")
    _read_whole_numbers_as_counts(parser)
    parser.add_lightning_class_args(LightningModule, "model", subclass_mode=True, required=False)
    parser.add_lightning_class_args(LightningDataModule, "data", subclass_mode=True, required=False)
    for key, callback in METHODS.items():
        parser.add_class_arguments(callback, key, instantiate=False, skip={"rule"})
    # Not required, as it would then be with the key absent too.
    parser.add_subclass_arguments(NoiseRule, "weight_noise.rule", required=False)
    for name in dir(lightning_sdr):
        getattr(lightning_sdr, name)  # Only an imported class is found by its short name.
    parser.add_optimizer_args()
    parser.add_lr_scheduler_args()
    return parser


@contextmanager
def parsing() -> Iterator[LightningArgumentParser]:
    """Yield the parser, with the working directory importable and its errors made short."""
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    try:
        yield _parser()
    except OmegaConfBaseException as error:
        key = str(error.full_key).replace(".init_args", "")
        raise RefusalError(f"Cannot resolve {key}: {str(error).splitlines()[0]}.") from None
    except ArgumentError as error:
        report = str(error)
    else:
        return
    # Outside the handler, so that the traceback of a user's broken module stands alone.
    raise RefusalError(in_one_line(report, _parser()))


def instantiate(parsed: Namespace, make: Callable[..., Any] = call, **options: Any) -> Namespace:
    """Make the objects in `parsed`, each by `make(cls, *args, **kwargs)`."""
    failures: list[Exception] = []

    def noting_failures(cls: type, /, *args: Any, **kwargs: Any) -> Any:
        try:
            return make(cls, *args, **kwargs)
        except Exception as error:
            lightnings = cls.__module__.startswith("lightning.")
            refused = lightnings and isinstance(error, ValueError | MisconfigurationException)
            failures.append(RefusalError(" ".join(str(error).split())) if refused else error)
            raise

    try:
        made: Namespace = _parser().instantiate(
            parsed, instantiators=[(noting_failures, object, True)], **options
        )
        return made
    except Exception:
        if not failures:
            raise
    raise failures[0]  # The parser has wrapped it in a complaint about types.

"""LightningCLI's parser with our keys, and its complaints cut to one sentence."""

import sys
import traceback
from argparse import ArgumentError
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, reduce
from operator import or_
from pathlib import Path
from typing import get_args

from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch import LightningDataModule, LightningModule, Trainer
from lightning.pytorch.cli import LightningArgumentParser
from omegaconf.errors import OmegaConfBaseException

import lightning_sdr
from lightning_sdr.callbacks.evolutional_dropout import EvolutionalDropoutCallback
from lightning_sdr.callbacks.stochastic_delta_rule import StochasticDeltaRule
from lightning_sdr.callbacks.weight_noise import WeightNoiseCallback
from lightning_sdr.noise.rules.base import NoiseRule
from lightning_sdr.recipes.errors import ConfigError, causes, raising_package
from lightning_sdr.recipes.messages import one_sentence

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
        raise ConfigError(f"Cannot resolve {key}: {str(error).splitlines()[0]}.") from None
    except ArgumentError as error:
        for cause in reversed(list(causes(error))):
            frames = traceback.walk_tb(cause.__traceback__)
            importing = any(frame.f_code.co_name == "<module>" for frame, _ in frames)
            if importing or isinstance(cause, SyntaxError):
                raise cause from None  # A user's module failed while it was imported.
        raise ConfigError(one_sentence(str(error), _parser())) from None
    except ValueError as error:
        # What a constructor raises comes wrapped in a complaint about types.
        own = next((c for c in causes(error) if raising_package(c) != "jsonargparse"), error)
        if isinstance(own, MisconfigurationException):
            raise ConfigError(" ".join(str(own).split())) from None
        raise own from None

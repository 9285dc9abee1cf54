"""From a resolved config to a Trainer, a model and its data."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from pkgutil import resolve_name
from typing import Any, Literal, cast

from jsonargparse import Namespace
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch import (
    Callback,
    LightningDataModule,
    LightningModule,
    Trainer,
    seed_everything,
)
from lightning.pytorch.callbacks import EarlyStopping
from lightning.pytorch.cli import LightningCLI, instantiate_class
from lightning.pytorch.plugins.io import TorchCheckpointIO

from lightning_sdr._checks import check_integer
from lightning_sdr._errors import RefusalError
from lightning_sdr.callbacks.internals import callbacks_of, saving_hyperparameters
from lightning_sdr.recipes.checkpoints import AtomicCheckpointIO
from lightning_sdr.recipes.files import Config
from lightning_sdr.recipes.parser import METHODS, instantiate, parsing
from lightning_sdr.recipes.stacking import is_ours

_MAX_DEVICES = 1024


@dataclass(frozen=True)
class Run:
    trainer: Trainer
    model: LightningModule
    data: LightningDataModule | None


def build(
    config: Config,
    *,
    seed: int | None = None,
    callbacks: Sequence[Callback] = (),
    **trainer_options: Any,
) -> Run:
    """Seed, then make what `config` describes. `trainer_options` replace the config's own."""
    seed = next(one for one in (seed, config.get("seed_everything"), 0) if one is not None)
    if seed is not False:
        check_integer("seed_everything", seed, 0, 2**32 - 1)
        seed_everything(seed, workers=True, verbose=False)
    check_buildable(config)
    options = trainer_arguments(config, without=trainer_options) | trainer_options
    model, data = build_model(config), build_part(config, "data")
    options["callbacks"] = [*method_callbacks(config), *options["callbacks"], *callbacks]
    return Run(make_trainer(options), model, data)


def check_buildable(config: Config) -> None:
    if config.get("start_from"):
        raise RefusalError("start_from is for fit alone; leave it out, or add --start_from null.")
    if config.get("lr_scheduler") and not config.get("optimizer"):
        raise RefusalError("lr_scheduler needs an optimizer key beside it.")


def _made(config: Config, *keys: str) -> Namespace:
    """Make the objects under those of `keys` that are set, and no others."""
    settings = {key: config[key] for key in keys if config.get(key) is not None}
    if not settings:
        return Namespace()
    with parsing() as parser:
        parsed = parser.parse_object(deepcopy(settings))
    wanted = Namespace({key: parsed[key] for key in settings})
    return instantiate(wanted, partial(_instantiate, settings), instantiate_groups=False)


def build_part(config: Config, key: Literal["model", "data"]) -> Any:
    """Make the model or the data alone, which needs none of the run's devices."""
    return _made(config, key).get(key)


def build_model(config: Config) -> LightningModule:
    """Make the model, with the config's optimiser in place of its own if there is one."""
    made = _made(config, "model", "optimizer", "lr_scheduler")
    model: Any = made["model"]
    if "optimizer" in made:
        model.configure_optimizers = partial(
            _configure_optimizers, model, made["optimizer"], made.get("lr_scheduler")
        )
    return cast(LightningModule, model)


def method_callbacks(config: Config) -> list[Callback]:
    made = _made(config, *METHODS)
    return [method(**vars(made[key])) for key, method in METHODS.items() if key in made]


def trainer_arguments(config: Config, without: Collection[str] = ()) -> dict[str, Any]:
    """Make the Trainer's arguments, with its callbacks as a list."""
    section = {key: value for key, value in config.get("trainer", {}).items() if key not in without}
    options: dict[str, Any] = vars(_made({"trainer": section}, "trainer")["trainer"])
    callbacks = options["callbacks"] or []
    return options | {"callbacks": callbacks if isinstance(callbacks, list) else [callbacks]}


def make_trainer(options: dict[str, Any]) -> Trainer:
    for key in ("accumulate_grad_batches", "check_val_every_n_epoch"):
        if options.get(key) is not None:
            check_integer(f"trainer.{key}", options[key], 1)
    if str(options.get("devices")).isdecimal():
        check_integer("trainer.devices", int(options["devices"]), 1, _MAX_DEVICES)
    try:
        trainer = Trainer(**options)
    except (MisconfigurationException, TypeError, ValueError) as error:
        raise RefusalError(f"trainer: {' '.join(str(error).split())}") from None
    if type(trainer.strategy.checkpoint_io) is TorchCheckpointIO:
        trainer.strategy.checkpoint_io = AtomicCheckpointIO()
    return trainer


@contextmanager
def refusing_bad_settings(trainer: Trainer) -> Iterator[None]:
    """Turn into refusals the two mistakes that a fit reports as plain errors."""
    for stopper in callbacks_of(trainer):
        if type(stopper) is EarlyStopping:
            for hook in ("on_train_epoch_end", "on_validation_end"):
                vars(stopper)[hook] = partial(_watch, getattr(EarlyStopping, hook), stopper)
    try:
        yield
    except ValueError as error:
        interval, batches = trainer.val_check_interval, trainer.num_training_batches
        if trainer.check_val_every_n_epoch and type(interval) is int and interval > batches:
            raise RefusalError(str(error)) from None
        raise


def _watch(hook: Callable[..., None], stopper: EarlyStopping, trainer: Trainer, *args: Any) -> None:
    try:
        hook(stopper, trainer, *args)
    except RuntimeError as error:
        if stopper.monitor in trainer.callback_metrics:
            raise
        raise RefusalError(str(error)) from None


def _instantiate(settings: Config, cls: type, /, *args: Any, **kwargs: Any) -> Any:
    """Make a user's model or data save its config as hyperparameters, as LightningCLI does.

    The arguments themselves may be paths or modules, which `weights_only` loading refuses.
    """
    specs = [settings[key] for key in ("model", "data") if key in settings]
    spec = next((spec for spec in specs if resolve_name(spec["class_path"]) is cls), None)
    if spec is None or is_ours(spec["class_path"]):
        return cls(*args, **kwargs)
    saved = {"_class_path": spec["class_path"], **spec.get("init_args", {})}
    saved |= spec.get("dict_kwargs", {})
    with saving_hyperparameters(saved):
        return cls(*args, **kwargs)


def _configure_optimizers(model: LightningModule, optimizer: Any, scheduler: Any) -> Any:
    try:
        made = instantiate_class(model.parameters(), optimizer)
    except ValueError as error:
        raise RefusalError(f"optimizer: {error}.") from None
    schedule = instantiate_class(made, scheduler) if scheduler else None
    return LightningCLI.configure_optimizers(model, made, schedule)

"""From a resolved config to a Trainer, a model and its data."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from pkgutil import resolve_name
from typing import Any, Literal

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
    settings = {key: value for key, value in deepcopy(config).items() if value is not None}
    settings.pop("format_version", None)
    for option in trainer_options:
        settings.get("trainer", {}).pop(option, None)
    if "start_from" in settings:
        raise RefusalError("start_from is for fit alone; leave it out, or add --start_from null.")
    with parsing(settings) as parser:
        parsed = parser.parse_object(deepcopy(settings))
    seed = parsed["seed_everything"] if seed is None else seed
    if seed is not False:
        check_integer("seed_everything", seed, 0, 2**32 - 1)
        seed_everything(seed, workers=True, verbose=False)
    made = instantiate(parsed, partial(_instantiate, settings))

    model = made["model"]
    if "optimizer" in settings:
        model.configure_optimizers = partial(
            _configure_optimizers, model, made["optimizer"], made.get("lr_scheduler")
        )
    elif "lr_scheduler" in settings:
        raise RefusalError("lr_scheduler needs an optimizer key beside it.")

    methods = [method(**vars(made[key])) for key, method in METHODS.items() if key in settings]
    options = vars(made["trainer"]) | trainer_options
    check_integer("trainer.accumulate_grad_batches", options["accumulate_grad_batches"], 1)
    if options["check_val_every_n_epoch"] is not None:
        check_integer("trainer.check_val_every_n_epoch", options["check_val_every_n_epoch"], 1)
    if str(options["devices"]).isdecimal():
        check_integer("trainer.devices", int(options["devices"]), 1, _MAX_DEVICES)
    configured = options.pop("callbacks") or []
    configured = configured if isinstance(configured, list) else [configured]
    try:
        trainer = Trainer(callbacks=[*methods, *configured, *callbacks], **options)
    except (MisconfigurationException, ValueError) as error:
        raise RefusalError(f"trainer: {' '.join(str(error).split())}") from None
    if type(trainer.strategy.checkpoint_io) is TorchCheckpointIO:
        trainer.strategy.checkpoint_io = AtomicCheckpointIO()
    return Run(trainer, model, made.get("data"))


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


def build_part(config: Config, key: Literal["model", "data"]) -> Any:
    """Make the model or the data alone, which needs none of the run's devices."""
    with parsing({key: config[key]}) as parser:
        parsed = parser.parse_object({key: deepcopy(config[key])})
    return instantiate(Namespace({key: parsed[key]}), instantiate_groups=False)[key]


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

"""`fit`, `validate`, `test` and `predict`."""

import logging
import shlex
import shutil
import sys
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from logging import LogRecord
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.utilities.model_helpers import is_overridden

from lightning_sdr.cli.checkpoints import LastCheckpoint, WholeWindows, check_checkpoint
from lightning_sdr.cli.run_folders import (
    CONFIG_FILE,
    LAST_CHECKPOINT,
    interrupted_folder,
    is_writer,
    new_folder,
)
from lightning_sdr.experiments.run.recording import Recorder
from lightning_sdr.recipes import ConfigError, Run, build, describe, resolve
from lightning_sdr.recipes.checkpoints import replacing
from lightning_sdr.recipes.errors import is_bad_input
from lightning_sdr.recipes.files import Config, dump_config

_HOOKS = {
    "fit": ("train_dataloader", "training_step"),
    "validate": ("val_dataloader", "validation_step"),
    "test": ("test_dataloader", "test_step"),
    "predict": ("predict_dataloader", None),
}


def main(command: str, argv: Sequence[str]) -> None:
    args = [arg for arg in argv if arg != "--print_config"]
    if len(args) < len(argv):
        print(dump_config(resolve(args, allow_missing=True)), end="")
        return
    _hide_advertising()
    config = resolve(args)
    ckpt_path = config.pop("ckpt_path", None)
    with _explaining_a_misfit(ckpt_path):
        if command == "fit":
            _fit(config, describe(args).name, ckpt_path)
        elif command == "predict":
            _predict(config, describe(args).name, ckpt_path)
        else:
            _score(command, config, ckpt_path)


def _hide_advertising() -> None:
    """Hide two of Lightning's messages on which a user can do nothing."""
    warnings.filterwarnings("ignore", ".*LeafSpec.*", FutureWarning)
    logging.getLogger("lightning.pytorch.utilities.rank_zero").addFilter(_is_no_tip)


def _is_no_tip(record: LogRecord) -> bool:
    return "Tip: For seamless cloud" not in str(record.msg)


def _fit(config: Config, name: str, ckpt_path: str | None) -> None:
    resumed = interrupted_folder(config, ckpt_path)
    folder = resumed or new_folder(config, name)
    if resumed:
        warnings.filterwarnings("ignore", "Checkpoint directory .* is not empty")
    with _removing_on_bad_input(None if resumed else folder):
        run = _build_in_folder(config, folder)
        trainer = run.trainer
        if not _has_stage(run, "fit"):
            raise ConfigError("The model has no training data or no training_step; see --data.")
        if ckpt_path:
            check_checkpoint(ckpt_path, trainer, resuming=True)
        try:
            trainer.fit(run.model, datamodule=run.data, ckpt_path=ckpt_path, weights_only=True)
        except SystemExit:  # How Lightning ends on Ctrl-C and on SIGTERM.
            if trainer.is_global_zero and (saved := _checkpoint(trainer)):
                again = ["fit", "--config", str(folder / CONFIG_FILE), "--ckpt_path", saved]
                print(f"Resume with: lightning-sdr {shlex.join(again)}", file=sys.stderr)
            raise
    metrics = {key: value.item() for key, value in trainer.callback_metrics.items()}
    if _has_stage(run, "test"):
        trainer.test(run.model, datamodule=run.data, verbose=False)
        metrics |= {key: value.item() for key, value in trainer.callback_metrics.items()}
    if trainer.is_global_zero:
        rows = {"config": folder / CONFIG_FILE, "checkpoint": _checkpoint(trainer) or "none saved"}
        saver = trainer.checkpoint_callback
        if isinstance(saver, ModelCheckpoint) and saver.monitor and not saver.last_model_path:
            rows["note"] = (
                f"that is the best by {saver.monitor}; the metrics are the final weights'"
            )
        _print_rows(metrics, rows | {"curves": f"lightning-sdr plot {shlex.quote(str(folder))}"})


def _build_in_folder(config: Config, folder: Path) -> Run:
    settings = config["trainer"]
    options: dict[str, Any] = {"default_root_dir": folder}
    if settings["logger"] in (None, True) and not settings["barebones"]:
        # Numbered, because a CSVLogger deletes the file that an earlier attempt left.
        options["logger"] = CSVLogger(folder, name="logs")
    last = LastCheckpoint(folder / LAST_CHECKPOINT)
    saving = settings["enable_checkpointing"] is not False and not settings["barebones"]
    callbacks = [Recorder(folder), WholeWindows(), *([last] if saving else [])]
    run = build(config, callbacks=callbacks, **options)
    own = [saver for saver in run.trainer.checkpoint_callbacks if saver is not last]
    if own and saving:
        run.trainer.callbacks.remove(last)  # type: ignore[attr-defined]
    for saver in own:
        if isinstance(saver, ModelCheckpoint) and saver.dirpath is None:
            saver.dirpath = str(last.path.parent.resolve())
    return run


def _checkpoint(trainer: Trainer) -> str | None:
    saver = trainer.checkpoint_callback
    if isinstance(saver, ModelCheckpoint):
        return saver.last_model_path or saver.best_model_path
    return str(saver.path) if isinstance(saver, LastCheckpoint) and saver.path.exists() else None


def _score(command: str, config: Config, ckpt_path: str | None) -> None:
    run = _build_to_evaluate(command, config, ckpt_path)
    results = getattr(run.trainer, command)(
        run.model, datamodule=run.data, ckpt_path=ckpt_path, verbose=False, weights_only=True
    )
    if run.trainer.is_global_zero:
        metrics = {key: value for result in results for key, value in result.items()}
        _print_rows(metrics, {"checkpoint": ckpt_path or "none"})


def _predict(config: Config, name: str, ckpt_path: str | None) -> None:
    # One process keeps the predictions whole and in the data's order.
    run = _build_to_evaluate("predict", config, ckpt_path, devices=1, num_nodes=1, strategy="auto")
    batches = run.trainer.predict(
        run.model, datamodule=run.data, ckpt_path=ckpt_path, weights_only=True
    )
    if batches and all(isinstance(batch, torch.Tensor) and batch.ndim for batch in batches):
        same_shape = len({batch.shape[1:] for batch in batches}) == 1  # type: ignore[union-attr]
        batches = torch.cat(batches) if same_shape else batches  # type: ignore[arg-type,assignment]
    path = new_folder(config, f"{name}-predict") / "predictions.pt"
    with replacing(path) as stream:
        torch.save(batches, stream)
    _print_rows({}, {"checkpoint": ckpt_path or "none", "predictions": path})


def _build_to_evaluate(command: str, config: Config, ckpt_path: str | None, **options: Any) -> Run:
    if config["trainer"]["logger"] in (None, True):
        options["logger"] = False
    # Lightning warns of a checkpoint's callback that is absent. This one writes nothing.
    run = build(config, callbacks=[Recorder()], **options)
    if not _has_stage(run, command):
        raise ConfigError(f"There is nothing to {command}: the model or the data lacks that stage.")
    if ckpt_path:
        check_checkpoint(ckpt_path, run.trainer, resuming=False)
    elif is_writer():
        print("warning: no --ckpt_path was given, so no weights are loaded.", file=sys.stderr)
    return run


def _has_stage(run: Run, command: str) -> bool:
    loader, step = _HOOKS[command]
    has_data = any(is_overridden(loader, owner) for owner in (run.data, run.model))
    return has_data and (step is None or is_overridden(step, run.model))


def _print_rows(metrics: Mapping[str, float], paths: Mapping[str, object]) -> None:
    rows = {key: f"{value:.4g}" for key, value in metrics.items()} | dict(paths)
    width = max(map(len, rows))
    print("\n" + "\n".join(f"{key:<{width}}  {value}" for key, value in rows.items()))


@contextmanager
def _removing_on_bad_input(folder: Path | None) -> Iterator[None]:
    """Leave no folder behind for a run that was refused before it had any result."""
    try:
        yield
    except Exception as error:
        if folder and is_writer() and is_bad_input(error):
            files = {path.name for path in folder.rglob("*") if path.is_file()}
            if files <= {CONFIG_FILE, "hparams.yaml"}:
                shutil.rmtree(folder)
        raise


@contextmanager
def _explaining_a_misfit(ckpt_path: str | None) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        heading, _, details = str(error).partition("\n")
        if not (ckpt_path and heading.startswith("Error(s) in loading state_dict")):
            raise
        first = details.splitlines()[0].split('", "')[0].strip(" \t.").replace('"', "")
        raise ConfigError(
            f"{ckpt_path} does not fit this config's model ({first}); use its run's config.yaml."
        ) from None

"""`lightning-sdr fit`."""

import shlex
import shutil
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from torch.nn.parameter import is_lazy

from lightning_sdr._errors import RefusalError
from lightning_sdr._output import writing_to
from lightning_sdr.callbacks.shipping import rounding_callbacks
from lightning_sdr.cli.checkpoints import LastCheckpoint, WholeWindows
from lightning_sdr.cli.failures import is_out_of_memory
from lightning_sdr.cli.loading import (
    check_resumable,
    explaining_a_misfit,
    load_weights,
    read_checkpoint,
    start_file,
    with_start_config,
)
from lightning_sdr.cli.printing import hide_advertising, print_rows, printed_config
from lightning_sdr.cli.run_folders import (
    CONFIG_FILE,
    LAST_CHECKPOINT,
    interrupted_folder,
    is_writer,
    locked,
    new_folder,
    write_config,
)
from lightning_sdr.cli.stages import check_not_diverged, has_stage, note_on_test_data
from lightning_sdr.data.card import find_card
from lightning_sdr.data.images import ImageDataModule
from lightning_sdr.data.limits import check_memory
from lightning_sdr.data.notices import few, notify
from lightning_sdr.experiments.run.recording import Recorder
from lightning_sdr.formats.floats import exact_weights
from lightning_sdr.models.classifier import ImageClassifier
from lightning_sdr.noise.exact import load_exact
from lightning_sdr.recipes import Run, build, describe, resolve
from lightning_sdr.recipes.building import refusing_bad_settings
from lightning_sdr.recipes.checkpoints import safe_loading
from lightning_sdr.recipes.errors import is_bad_input
from lightning_sdr.recipes.files import Config
from lightning_sdr.recipes.resolving import for_checkpoint


def main(argv: Sequence[str]) -> None:
    argv = with_start_config(argv)
    if printed_config(argv):
        return
    hide_advertising()
    config = resolve(argv)
    ckpt_path = config.pop("ckpt_path", None)
    # A resume has come further than the weights that its run started from.
    source = ckpt_path or (config.get("start_from") and start_file(config["start_from"]))
    resumed = interrupted_folder(config, ckpt_path)
    folder = resumed or new_folder(config, describe(argv).name)
    with _removing_on_bad_input(None if resumed else folder), writing_to(folder), locked(folder):
        if resumed:
            warnings.filterwarnings("ignore", "Checkpoint directory .* is not empty")
        else:
            write_config(config, folder)
        run = _build_in_folder(for_checkpoint(config, None) if source else config, folder)
        if not has_stage(run, "fit"):
            raise RefusalError("The model has no training data or no training_step; see --data.")
        _check_can_train(run)
        _name_unrounded_layers(config, run)
        if source:
            _prepare_loading(run, source, resuming=bool(ckpt_path))
        with (
            explaining_a_misfit(run.model, ckpt_path),
            refusing_bad_settings(run.trainer),
            _saying_how_to_resume(run.trainer, folder),
        ):
            metrics = _fit_and_test(run, ckpt_path)
    if run.trainer.is_global_zero:
        print_rows(metrics, _results(run, folder))
    check_not_diverged(run, metrics)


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
    for saver in _users_savers(run.trainer):
        if saver.dirpath is None:
            saver.dirpath = str(last.path.parent.resolve())
            if saver.filename == last.path.stem:
                last.path = last.path.with_stem("final")
    return run


def _check_can_train(run: Run) -> None:
    """The system would grant the memory, and then kill the process without a word."""
    if run.trainer.strategy.root_device.type == "cpu":
        trained = [one for one in run.model.parameters() if one.requires_grad and not is_lazy(one)]
        size = sum(one.numel() * one.element_size() for one in trained)
        # Weights and gradients; our image models' optimisers keep one more copy at least.
        copies = 3 if isinstance(run.model, ImageClassifier) else 2
        check_memory(copies * size, "Training this model", "choose a smaller one")


def _name_unrounded_layers(config: Config, run: Run) -> None:
    """Only the user knows whether a frozen part will ship, or is a teacher that stays behind."""
    noise = config.get("weight_noise")
    if not noise or noise["frozen"] or noise["include"] or noise["exclude"]:
        return
    weights = run.model.named_parameters()
    frozen = [name for name, one in weights if not one.requires_grad and one.dim() > 1]
    if frozen and rounding_callbacks(run.trainer):
        notify(f"The frozen {few(frozen)} stay exact; --weight_noise.frozen true rounds them too.")


def _prepare_loading(run: Run, path: str, *, resuming: bool) -> None:
    if (checkpoint := read_checkpoint(path)) is None:
        return
    if isinstance(run.data, ImageDataModule) and (card := find_card(checkpoint)):
        run.data.follow(card, classes_only=True)
    if resuming:
        check_resumable(path, checkpoint, run.trainer)
    else:
        run.model.configure_model()
        load_weights(run.model, path, checkpoint)
        load_exact(run.model, exact_weights(checkpoint))


def _fit_and_test(run: Run, ckpt_path: str | None) -> dict[str, float]:
    trainer = run.trainer
    trainer.fit(run.model, datamodule=run.data, ckpt_path=ckpt_path, **safe_loading(trainer))
    metrics = {key: value.item() for key, value in trainer.callback_metrics.items()}
    unlabelled = isinstance(run.data, ImageDataModule) and not run.data.has_test_set
    if has_stage(run, "test") and not unlabelled:
        trainer.test(run.model, datamodule=run.data, verbose=False)
        metrics |= {key: value.item() for key, value in trainer.callback_metrics.items()}
    return metrics


def _users_savers(trainer: Trainer) -> list[ModelCheckpoint]:
    return [saver for saver in trainer.checkpoint_callbacks if isinstance(saver, ModelCheckpoint)]


def _last_saved(trainer: Trainer) -> Path | None:
    savers = [saver for saver in trainer.checkpoint_callbacks if isinstance(saver, LastCheckpoint)]
    return next((saver.path for saver in savers if saver.path.exists()), None)


def _results(run: Run, folder: Path) -> dict[str, object]:
    rows = {"note": note_on_test_data(run), "config": folder / CONFIG_FILE}
    rows["checkpoint"] = _last_saved(run.trainer) or "none saved"
    for saver in _users_savers(run.trainer):
        if saver.monitor:
            rows[f"best-{saver.monitor}"] = saver.best_model_path
    return {**rows, "curves": f"lightning-sdr plot {shlex.quote(str(folder))}"}


@contextmanager
def _saying_how_to_resume(trainer: Trainer, folder: Path) -> Iterator[None]:
    try:
        yield
    except (SystemExit, KeyboardInterrupt):
        if trainer.is_global_zero and (saved := _last_saved(trainer)):
            again = ["fit", "--config", str(folder / CONFIG_FILE), "--ckpt_path", str(saved)]
            print(f"Resume with: lightning-sdr {shlex.join(again)}", file=sys.stderr)
        raise


@contextmanager
def _removing_on_bad_input(folder: Path | None) -> Iterator[None]:
    """Leave no folder behind for a run that was refused before it had any result."""
    try:
        yield
    except Exception as error:
        if folder and is_writer() and (is_bad_input(error) or is_out_of_memory(error)):
            files = {path.name for path in folder.rglob("*") if path.is_file()}
            if files <= {CONFIG_FILE, "hparams.yaml", ".lock"}:
                shutil.rmtree(folder)
        raise

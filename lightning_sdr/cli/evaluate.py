"""`validate`, `test`, and `predict` on a run's own data."""

import sys
from collections.abc import Sequence
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer

from lightning_sdr._errors import RefusalError
from lightning_sdr._output import writing
from lightning_sdr.callbacks.shipping import rounding_callbacks
from lightning_sdr.cli.failures import DIVERGED
from lightning_sdr.cli.loading import (
    Checkpoint,
    Request,
    explaining_a_misfit,
    read_checkpoint,
    read_request,
)
from lightning_sdr.cli.printing import hide_advertising, print_rows, printed_config
from lightning_sdr.cli.run_folders import is_writer, new_folder, write_config
from lightning_sdr.cli.stages import check_not_diverged, has_stage, note_on_test_data
from lightning_sdr.data.card import find_card
from lightning_sdr.data.images import ImageDataModule
from lightning_sdr.experiments.run.recording import Recorder
from lightning_sdr.formats.floats import awaits_rounding, round_as_trained
from lightning_sdr.models.classifier import ImageClassifier
from lightning_sdr.recipes import Run, build, describe, resolve
from lightning_sdr.recipes.checkpoints import safe_loading
from lightning_sdr.recipes.files import Config
from lightning_sdr.recipes.resolving import for_checkpoint


class _RoundOlderCheckpoint(Callback):
    """Rounds an older release's checkpoint, where the config and the model would not."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint

    def _round(self, trainer: Trainer, pl_module: LightningModule) -> None:
        done = isinstance(pl_module, ImageClassifier) or rounding_callbacks(trainer)
        if awaits_rounding(self._checkpoint) and not done:
            round_as_trained(pl_module, self._checkpoint)

    on_validation_start = on_test_start = on_predict_start = _round


def main(command: str, argv: Sequence[str]) -> None:
    request = read_request(argv)
    if request.words:
        raise RefusalError(f"{command} takes one run, but also got {request.words[0]!r}.")
    if not (request.ckpt_path or request.flags):
        raise RefusalError(
            f"{command} needs a run: give the folder that fit made, or a checkpoint."
        )
    if request.ckpt_path and not (request.run_config or request.names_model):
        read_checkpoint(request.ckpt_path)
        raise RefusalError(f"{request.ckpt_path} is in no run's folder; add --config for its data.")
    if printed_config(request.args):
        return
    hide_advertising()
    config = resolve(request.args, read_data=False)
    ckpt_path = config.pop("ckpt_path", None)
    checkpoint = read_checkpoint(ckpt_path)
    run = _build(command, request, config, ckpt_path, checkpoint or {})
    with explaining_a_misfit(run.model, ckpt_path):
        options = {"datamodule": run.data, "ckpt_path": ckpt_path, **safe_loading(run.trainer)}
        note = None if command == "validate" else note_on_test_data(run)
        rows: dict[str, object] = {"note": note, "checkpoint": ckpt_path or "none"}
        metrics: dict[str, float] = {}
        if command == "predict":
            predictions = _joined(run.trainer.predict(run.model, **options))
            check_not_diverged(run, {})
            if torch.is_tensor(predictions) and predictions.isnan().all():
                raise RefusalError(f"The model gives nothing but NaN; {DIVERGED}")
            folder = new_folder(config, f"{describe(request.args).name}-predict")
            write_config(config, folder)
            rows["predictions"] = path = folder / "predictions.pt"
            with writing(path) as stream:
                torch.save(predictions, stream)
        else:
            for result in getattr(run.trainer, command)(run.model, verbose=False, **options):
                metrics |= result
    if run.trainer.is_global_zero:
        print_rows(metrics, rows)
    check_not_diverged(run, metrics)


def _build(
    command: str, request: Request, config: Config, ckpt_path: str | None, checkpoint: Checkpoint
) -> Run:
    card = find_card(checkpoint)
    if card is None:
        config["model"] = resolve(request.args)["model"]
    # One process keeps the predictions whole and in the data's order.
    options: dict[str, Any] = (
        {"devices": 1, "num_nodes": 1, "strategy": "auto"} if command == "predict" else {}
    )
    if config["trainer"]["logger"] in (None, True):
        options["logger"] = False
    # Lightning warns of a checkpoint's callback that is absent. This one writes nothing.
    callbacks = [Recorder(), _RoundOlderCheckpoint(checkpoint)]
    sized = for_checkpoint(config, card) if ckpt_path else config
    run = build(sized, callbacks=callbacks, **options)
    if not has_stage(run, command):
        raise RefusalError(
            f"There is nothing to {command}: the model or the data lacks that stage."
        )
    if card and isinstance(run.data, ImageDataModule):
        run.data.follow(card)
    if not ckpt_path and is_writer():
        print("warning: no --ckpt_path was given, so no weights are loaded.", file=sys.stderr)
    return run


def _joined(batches: Any) -> Any:
    tensors = batches and all(isinstance(batch, torch.Tensor) and batch.ndim for batch in batches)
    same_shape = tensors and len({batch.shape[1:] for batch in batches}) == 1
    return torch.cat(batches) if same_shape else batches

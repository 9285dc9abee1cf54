"""Finding and reading the checkpoint that a command was pointed at."""

import pickle
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from torch.nn.parameter import is_lazy

from lightning_sdr._archives import check_intact
from lightning_sdr._errors import RefusalError
from lightning_sdr.callbacks.internals import callbacks_of
from lightning_sdr.cli.run_folders import CONFIG_FILE, LAST_CHECKPOINT
from lightning_sdr.recipes.flags import as_argument, split_arguments
from lightning_sdr.recipes.packaged import PRETRAINED, overlay_names

Checkpoint = dict[str, Any]
_NAMING_A_MODEL = {"--config", "-c", "--model", "--model.class_path"}


@dataclass(frozen=True)
class Request:
    """Arguments in which a run or a checkpoint may stand for `--config` and `--ckpt_path`."""

    ckpt_path: str | None
    run_config: Path | None
    flags: list[str]
    words: list[str]
    names_model: bool

    @property
    def args(self) -> list[str]:
        config = [f"--config={self.run_config}"] if self.run_config else []
        return config + self.flags + ([f"--ckpt_path={self.ckpt_path}"] if self.ckpt_path else [])


def read_request(argv: Sequence[str]) -> Request:
    words, flags = split_arguments(argv)
    given = dict(flags)
    names_model = bool(given.keys() & _NAMING_A_MODEL)
    path, by_flag = given.get("--ckpt_path"), "--ckpt_path" in given
    if words and not by_flag:
        path = words.pop(0)
        if not Path(path).expanduser().exists():
            raise RefusalError(f"{path} does not exist; give a run's folder or a checkpoint.")
    run_config = None
    if path and "://" not in path:
        path = str(_checkpoint_in(Path(path).expanduser(), must_be_run=not by_flag))
        run_config = None if by_flag and names_model else _config_beside(Path(path))
    others = [as_argument(*flag) for flag in flags if not (path and flag[0] == "--ckpt_path")]
    return Request(path, run_config, others, words, names_model)


def with_start_config(argv: Sequence[str]) -> list[str]:
    """Let `--start_from RUN` stand for the run's config too, unless a config comes before it."""
    words, flags = split_arguments(argv)
    names = [flag for flag, _ in flags]
    if words or "--start_from" not in names:
        return list(argv)
    at = names.index("--start_from")
    if (place := flags[at][1]) is None or place == "null":
        return list(argv)
    path = Path(start_file(place))
    overlays = set(overlay_names()) - {PRETRAINED}
    named = any(flag in _NAMING_A_MODEL and value not in overlays for flag, value in flags[:at])
    config = None if named else _config_beside(path)
    return [*([f"--config={config}"] if config else []), *argv, f"--start_from={path}"]


def start_file(place: str) -> str:
    """Return the checkpoint that `start_from` means."""
    path = _checkpoint_in(Path(place).expanduser(), must_be_run=True)
    if not path.is_file():
        raise RefusalError(f"--start_from {place} is neither a run's folder nor a local file.")
    return str(path)


def _config_beside(checkpoint: Path) -> Path | None:
    folder = checkpoint.absolute().parent
    in_run = folder.match(LAST_CHECKPOINT.parent.name) and folder.with_name(CONFIG_FILE).is_file()
    return folder.with_name(CONFIG_FILE) if in_run else None


def _checkpoint_in(path: Path, *, must_be_run: bool) -> Path:
    if not path.is_dir() or path.suffix == ".ckpt":
        return path
    if (path / LAST_CHECKPOINT).exists():
        return path / LAST_CHECKPOINT
    found = sorted((path / LAST_CHECKPOINT.parent).glob("*.ckpt"))
    if len(found) == 1:
        return found[0]
    if not must_be_run:
        return path
    if choices := found or sorted(path.glob("*.ckpt")) or sorted(path.glob("version_*")):
        raise RefusalError(f"Name one checkpoint or run in {path}, such as {choices[-1]}.")
    raise RefusalError(f"{path} holds no {LAST_CHECKPOINT}; first give the folder that fit made.")


def read_checkpoint(path: str | None) -> Checkpoint | None:
    """Return None for remote and sharded checkpoints too, which are the strategy's to read."""
    if path is None or "://" in path or Path(path).is_dir():
        return None
    if not Path(path).is_file():
        raise RefusalError(f"--ckpt_path {path} does not exist.")
    check_intact(path)
    try:
        checkpoint = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except pickle.UnpicklingError:
        raise RefusalError(
            f"{path} holds objects other than tensors and plain values, which are unsafe to load."
        ) from None
    except PermissionError as error:
        raise RefusalError(f"Cannot read {path}: {error.strerror}.") from None
    except (RuntimeError, OSError):
        checkpoint = None
    if not isinstance(checkpoint, dict) or "state_dict" not in checkpoint:
        raise RefusalError(f"{path} is not a Lightning checkpoint, or was cut short.")
    return checkpoint


def check_resumable(path: str, checkpoint: Checkpoint, trainer: Trainer) -> None:
    """Refuse a resume that has no optimiser to go on with, or would silently drop its sigma."""
    if "optimizer_states" not in checkpoint:
        raise RefusalError(
            f"{path} holds weights only; give it as --start_from, not as --ckpt_path."
        )
    claimed = {callback.state_key for callback in callbacks_of(trainer)}
    for key, state in checkpoint.get("callbacks", {}).items():
        is_noise = key.startswith(("StochasticDeltaRule", "WeightNoiseCallback"))
        if is_noise and state.get("sigma") and key not in claimed:
            raise RefusalError(
                f"{path} holds the sigma of {key}, which this config lacks; "
                "resume with the run's own config.yaml."
            )


def load_weights(model: LightningModule, path: str, checkpoint: Checkpoint) -> None:
    with explaining_a_misfit(model, path):
        model.load_state_dict(checkpoint["state_dict"], strict=model.strict_loading)


@contextmanager
def explaining_a_misfit(model: LightningModule, path: str | None) -> Iterator[None]:
    """Compare after a failure and not before, as a model may make its layers while it loads."""
    try:
        yield
    except RuntimeError:
        checkpoint = read_checkpoint(path) if model.global_step == 0 else None
        if checkpoint and (misfit := _misfit(model, checkpoint)):
            raise RefusalError(
                f"{path} does not fit this config's model ({misfit}); use its run's config.yaml."
            ) from None
        raise


def _misfit(model: LightningModule, checkpoint: Checkpoint) -> str | None:
    own, saved = model.state_dict(), checkpoint["state_dict"]
    if model.strict_loading and (odd := sorted(own.keys() ^ saved.keys())):
        return f"only the {'model' if odd[0] in own else 'checkpoint'} has {odd[0]}"
    for name, value in own.items():
        both = (saved.get(name), value)
        shapes = [tuple(one.shape) for one in both if torch.is_tensor(one) and not is_lazy(one)]
        if len(set(shapes)) > 1:
            return f"{name} has shape {shapes[0]} there and {shapes[1]} here"
    return None

"""Finding and reading the checkpoint that a command was pointed at."""

import pickle
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Trainer

from lightning_sdr.callbacks.internals import callbacks_of
from lightning_sdr.cli.run_folders import CONFIG_FILE, LAST_CHECKPOINT
from lightning_sdr.recipes import ConfigError
from lightning_sdr.recipes.flags import as_argument, split_arguments

Checkpoint = dict[str, Any]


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
    names_model = bool(given.keys() & {"--config", "-c", "--model", "--model.class_path"})
    path, by_flag = given.get("--ckpt_path"), "--ckpt_path" in given
    if words and not by_flag:
        path = words.pop(0)
        if not Path(path).expanduser().exists():
            raise ConfigError(f"{path} does not exist; give a run's folder or a checkpoint.")
    run_config = None
    if path and "://" not in path:
        path = str(_checkpoint_in(Path(path).expanduser(), must_be_run=not by_flag))
        folder = Path(path).absolute().parent
        beside = (
            folder.with_name(CONFIG_FILE) if folder.match(LAST_CHECKPOINT.parent.name) else None
        )
        if beside and beside.is_file() and not (by_flag and names_model):
            run_config = beside
    others = [as_argument(*flag) for flag in flags if not (path and flag[0] == "--ckpt_path")]
    return Request(path, run_config, others, words, names_model)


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
        raise ConfigError(f"Name one checkpoint or run in {path}, such as {choices[-1]}.")
    raise ConfigError(f"{path} holds no {LAST_CHECKPOINT}; first give the folder that fit made.")


def read_checkpoint(path: str | None) -> Checkpoint | None:
    """Return None for remote and sharded checkpoints too, which are the strategy's to read."""
    if path is None or "://" in path or Path(path).is_dir():
        return None
    if not Path(path).is_file():
        raise ConfigError(f"--ckpt_path {path} does not exist.")
    try:
        checkpoint = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except pickle.UnpicklingError:
        raise ConfigError(
            f"{path} holds objects other than tensors and plain values, which are unsafe to load."
        ) from None
    except PermissionError as error:
        raise ConfigError(f"Cannot read {path}: {error.strerror}.") from None
    except (RuntimeError, OSError):
        checkpoint = None
    if not isinstance(checkpoint, dict) or "state_dict" not in checkpoint:
        raise ConfigError(f"{path} is not a Lightning checkpoint, or was cut short.")
    return checkpoint


def check_resumable(path: str, checkpoint: Checkpoint, trainer: Trainer) -> None:
    """Refuse a resume that has no optimiser to go on with, or would silently drop its sigma."""
    if "optimizer_states" not in checkpoint:
        raise ConfigError(f"{path} holds weights only, so training cannot resume from it.")
    claimed = {callback.state_key for callback in callbacks_of(trainer)}
    for key, state in checkpoint.get("callbacks", {}).items():
        is_noise = key.startswith(("StochasticDeltaRule", "WeightNoiseCallback"))
        if is_noise and state.get("sigma") and key not in claimed:
            raise ConfigError(
                f"{path} holds the sigma of {key}, which this config lacks; "
                "resume with the run's own config.yaml."
            )


@contextmanager
def explaining_a_misfit(ckpt_path: str | None) -> Iterator[None]:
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

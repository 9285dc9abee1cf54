"""One folder a run, never shared with another run."""

from itertools import count
from pathlib import Path

from lightning.pytorch.utilities import rank_zero_only

from lightning_sdr.recipes import ConfigError
from lightning_sdr.recipes.checkpoints import replacing
from lightning_sdr.recipes.files import FORMAT_VERSION, Config, dump_config, read_config

CONFIG_FILE = "config.yaml"
LAST_CHECKPOINT = Path("checkpoints", "last.ckpt")


def is_writer() -> bool:
    """Tell whether this process is the one that writes, before any Trainer exists."""
    return bool(getattr(rank_zero_only, "rank", 0) == 0)


def interrupted_folder(config: Config, ckpt_path: str | None) -> Path | None:
    """Return the folder of the run that `config` continues unchanged from its last checkpoint."""
    if ckpt_path is None or not Path(ckpt_path).absolute().match(str(LAST_CHECKPOINT)):
        return None
    folder = Path(ckpt_path).absolute().parents[1]
    if not (folder / CONFIG_FILE).is_file():
        return None
    saved = read_config(folder / CONFIG_FILE) | {"format_version": FORMAT_VERSION}
    return folder if saved == config else None


def new_folder(config: Config, name: str) -> Path:
    """Create the next `version_N` of `name`, holding `config`. Other ranks get an unused path."""
    root = str(config["trainer"]["default_root_dir"] or "runs")
    if "://" in root:
        raise ConfigError(f"trainer.default_root_dir must be a local folder, got {root!r}.")
    parent = Path(root).expanduser() / name
    if not is_writer():
        return parent
    try:
        parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise ConfigError(
            f"Cannot create {parent} ({error.strerror}); choose another --trainer.default_root_dir."
        ) from None
    taken = [path.name.removeprefix("version_") for path in parent.glob("version_*")]
    for number in count(max((int(text) for text in taken if text.isdecimal()), default=-1) + 1):
        folder = parent / f"version_{number}"
        try:
            folder.mkdir()
        except FileExistsError:
            continue  # A run that started at the same moment has it.
        break
    with replacing(folder / CONFIG_FILE) as stream:
        stream.write(dump_config(config).encode())
    return folder

"""From command-line arguments to one plain config that replays the same run."""

from collections.abc import Sequence

import yaml
from jsonargparse import Namespace
from omegaconf import OmegaConf

from lightning_sdr.recipes.errors import ConfigError
from lightning_sdr.recipes.files import FORMAT_VERSION, Config
from lightning_sdr.recipes.parser import parsing
from lightning_sdr.recipes.stacking import METHOD_KEYS, Stack, is_ours

_SET_BY_DATA = ("num_classes", "in_channels", "image_size")


def resolve(args: Sequence[str], *, allow_missing: bool = False) -> Config:
    """Return the config that `args` describe, with every default and interpolation filled in.

    With `allow_missing`, required values and the data's files need not be there yet.
    """
    stack = Stack(args)
    with parsing() as parser:
        parsed = parser.parse_args(stack.parser_args())
        dumped = yaml.safe_load(parser.dump(parsed, format="yaml", skip_unset=False))
    config: Config = {"format_version": FORMAT_VERSION} | dumped
    if not config.get("model"):
        raise ConfigError(
            "No model was given; name a recipe (--config quickstart) or a class (--model my.Net)."
        )
    config.setdefault("data", None)
    for key in METHOD_KEYS:
        if key not in stack.methods:
            config[key] = None
    for key in ("ckpt_path", "optimizer", "lr_scheduler"):
        if config.get(key) is None:
            config.pop(key, None)
    if config["seed_everything"] is True:
        config["seed_everything"] = 0  # What Lightning picks, written down.

    missing = sorted(OmegaConf.missing_keys(config))
    if missing and not allow_missing:
        flag = missing[0].replace(".init_args", "")
        raise ConfigError(f"{flag} is required; add --{flag} VALUE after the last --config.")
    if is_ours(config["model"]["class_path"]):
        _check_dropout_has_a_rate(config)
        if config["data"] and not missing:
            try:
                _copy_counts(config, parsed["data"], stack)
            except FileNotFoundError:
                if not allow_missing:
                    raise
    return config


def _copy_counts(config: Config, parsed_data: Namespace, stack: Stack) -> None:
    """Size the model for the data, in the config itself, so that the saved one replays."""
    arguments = config["model"].get("init_args", {})
    names = [name for name in _SET_BY_DATA if name in arguments]
    if not names:
        return
    with parsing() as parser:
        data = parser.instantiate(Namespace(data=parsed_data), instantiate_groups=False)["data"]
    flags = {flag.replace(".init_args", "") for flag, _ in stack.flags}
    for name in names:
        count = getattr(data, name, None)
        if not isinstance(count, int):
            continue
        if f"--model.{name}" in flags and arguments[name] != count:
            raise ConfigError(
                f"--model.{name} is {arguments[name]}, but the data's is {count}; leave it out."
            )
        arguments[name] = count


def _check_dropout_has_a_rate(config: Config) -> None:
    settings = config["evolutional_dropout"]
    rate = config["model"].get("init_args", {}).get("dropout")
    if settings and settings["p"] is None and rate == 0:
        raise ConfigError(
            "Evolutional dropout would do nothing, as the model's dropout rate is 0; "
            "set --model.dropout."
        )

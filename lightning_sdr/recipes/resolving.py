"""From command-line arguments to one plain config that replays the same run."""

from collections.abc import Sequence
from copy import deepcopy

import yaml
from jsonargparse import Namespace
from omegaconf import OmegaConf

from lightning_sdr._errors import RefusalError
from lightning_sdr.data.card import DataCard
from lightning_sdr.recipes.files import FORMAT_VERSION, Config
from lightning_sdr.recipes.parser import instantiate, parsing
from lightning_sdr.recipes.stacking import METHOD_KEYS, NO_RULE, Stack, is_ours

_SET_BY_DATA = ("num_classes", "in_channels", "image_size")


def resolve(args: Sequence[str], *, allow_missing: bool = False, read_data: bool = True) -> Config:
    """Return the config that `args` describe, with every default and interpolation filled in.

    With `allow_missing`, required values and the data's files need not be there yet.
    Without `read_data`, the model is not sized for the data, as a checkpoint's card will size it.
    """
    stack = Stack(args)
    config, parsed = _parse(stack)
    if not config.get("model"):
        raise RefusalError(
            "No model was given; name a recipe (--config quickstart) or a class (--model my.Net)."
        )
    missing = sorted(OmegaConf.missing_keys(config))
    if missing and not allow_missing:
        flag = missing[0].replace(".init_args", "")
        raise RefusalError(f"{flag} is required; add --{flag} VALUE after the last --config.")
    if is_ours(config["model"]["class_path"]):
        _check_dropout_has_a_rate(config)
        _share_backbone(config, parsed, stack)
        _reach_frozen_layers(config, stack)
        if config["data"] and read_data and not missing:
            try:
                _copy_counts(config, parsed["data"], stack)
            except FileNotFoundError:
                if not allow_missing:
                    raise
    return config


def resolve_methods(args: Sequence[str]) -> Config:
    """Return the settings of the methods that `args` switch on, for a model in no config."""
    stack = Stack(args)
    if others := sorted(stack.keys - set(METHOD_KEYS)):
        raise RefusalError(
            f"{' + '.join(stack.names) or 'An arm'} sets {others[0]}, but beside factories a "
            f"config can set only {', '.join(METHOD_KEYS)}."
        )
    config, _ = _parse(stack)
    return {key: config[key] for key in stack.methods}


def _parse(stack: Stack) -> tuple[Config, Namespace]:
    with parsing() as parser:
        parsed = parser.parse_args(stack.parser_args())
        dumped = yaml.safe_load(
            parser.dump(parsed, format="yaml", skip_unset=False, skip_validation=True)
        )
    config: Config = {"format_version": FORMAT_VERSION} | dumped
    config.setdefault("data", None)
    for key in METHOD_KEYS:
        if key not in stack.methods:
            config[key] = None
    if config["weight_noise"] and not config["weight_noise"].get("rule"):
        raise RefusalError(NO_RULE)
    for key in ("ckpt_path", "start_from", "optimizer", "lr_scheduler", "weight_noise"):
        if config.get(key) is None:
            config.pop(key, None)
    if config["seed_everything"] is True:
        config["seed_everything"] = 0  # What Lightning picks, written down.
    return config, parsed


def for_checkpoint(config: Config, card: DataCard | None) -> Config:
    """Return `config` with a model of the card's size, and no download of weights to replace."""
    config = deepcopy(config)
    config.pop("start_from", None)
    if is_ours(config["model"]["class_path"]):
        arguments = config["model"].get("init_args", {})
        changes = {name: getattr(card, name) for name in _SET_BY_DATA} if card else {}
        changes["weights"] = False
        arguments.update({name: value for name, value in changes.items() if name in arguments})
    return config


def _share_backbone(config: Config, parsed: Namespace, stack: Stack) -> None:
    """Give the data the model's backbone, so that images are prepared as that model expects."""
    backbone = config["model"].get("init_args", {}).get("backbone")
    if backbone is None or "backbone" not in (config["data"] or {}).get("init_args", {}):
        return
    for flag in ("--data.normalization", "--data.backbone"):
        if flag in stack.short_flags:
            raise RefusalError(f"{flag} follows --model.backbone, {backbone}; leave it out.")
    config["data"]["init_args"]["backbone"] = parsed["data.init_args.backbone"] = backbone


def _reach_frozen_layers(config: Config, stack: Stack) -> None:
    """A backbone's frozen layers are rounded, or run on analog hardware, like the others."""
    noise = config.get("weight_noise")
    if noise and "frozen_share" in config["model"].get("init_args", {}):
        for_hardware = noise["rule"]["class_path"].endswith((".Rounding", ".AnalogNoise"))
        noise["frozen"] |= for_hardware and "--weight_noise.frozen" not in stack.stated


def _copy_counts(config: Config, parsed_data: Namespace, stack: Stack) -> None:
    """Size the model for the data, in the config itself, so that the saved one replays."""
    arguments = config["model"].get("init_args", {})
    names = [name for name in _SET_BY_DATA if name in arguments]
    if not names:
        return
    data = instantiate(Namespace(data=parsed_data), instantiate_groups=False)["data"]
    for name in names:
        count = getattr(data, name, None)
        if not isinstance(count, int):
            continue
        if f"--model.{name}" in stack.short_flags and arguments[name] != count:
            raise RefusalError(
                f"--model.{name} is {arguments[name]}, but the data's is {count}; leave it out."
            )
        arguments[name] = count


def _check_dropout_has_a_rate(config: Config) -> None:
    settings = config["evolutional_dropout"]
    rate = config["model"].get("init_args", {}).get("dropout")
    if settings and settings["p"] is None and rate == 0:
        raise RefusalError(
            "Evolutional dropout would do nothing, as the model's dropout rate is 0; "
            "set --model.dropout."
        )

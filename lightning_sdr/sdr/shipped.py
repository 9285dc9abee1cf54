"""Which parameters already hold their rounded values: rounding again would move them again."""

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from lightning_sdr.sdr.rule_calls import Parts
from lightning_sdr.sdr.rules.base import NoiseRule

# Each parameter's version when it was rounded, and the rule. Any later write makes it exact again.
_rounded = WeakIdKeyDictionary()


def note(parts: Parts) -> None:
    for bank, positions in parts:
        for at in positions:
            _rounded[bank.parameters[at]] = (bank.parameters[at]._version, bank.rule.describe())


def is_rounded(parameter: Tensor, rule: NoiseRule) -> bool:
    return bool(_rounded.get(parameter) == (parameter._version, rule.describe()))


def still_exact(parts: Parts) -> Parts:
    exact = [
        (bank, [at for at in positions if not is_rounded(bank.parameters[at], bank.rule)])
        for bank, positions in parts
    ]
    return [(bank, positions) for bank, positions in exact if positions]

"""Put evolutional dropout into a model, and take it out again, with no change of `state_dict`."""

import warnings
from collections.abc import Callable, Sequence
from functools import partial

from torch import nn
from torch.jit._script import RecursiveScriptModule
from torch.nn.modules.dropout import _DropoutNd

from lightning_sdr._checks import check_choice, check_number
from lightning_sdr._errors import RefusalError
from lightning_sdr._names import as_globs, matching, plain_name, some_names
from lightning_sdr.dropout.layers import SAMPLERS, EvolutionalDropout
from lightning_sdr.dropout.stand_ins import FORWARDS, DropoutHook, StandIn, replace_forward
from lightning_sdr.dropout.units import UNITS

Globs = str | Sequence[str] | None
# Multinomial masks have about 1/p times the variance of standard dropout.
_LOWEST_QUIET_RATE = 0.3


class Injection:
    """The result of surgery. `str()` says what it did.

    Attributes:
        layers: The new layers, by the name of the module that each replaces or follows.
        skipped: The model's other dropout, by name, with the reason why it stays.
    """

    def __init__(self, action: str) -> None:
        self.layers: dict[str, EvolutionalDropout] = {}
        self.skipped: dict[str, str] = {}
        self._action = action
        self._undo: list[Callable[[], None]] = []

    def remove(self) -> None:
        """Put the model back as it was. A second call does nothing."""
        while self._undo:
            self._undo.pop()()

    def __str__(self) -> str:
        done = some_names([f"{name} (p={layer.p:g})" for name, layer in self.layers.items()])
        text = f"Evolutional dropout {self._action} {done or 'nothing'}."
        for reason in dict.fromkeys(self.skipped.values()):
            names = [name for name, why in self.skipped.items() if why == reason]
            text += f" Not replaced ({reason}): {some_names(names)}."
        return text


class Surgery:
    """The checked options of `inject_evolutional_dropout`, ready to apply to a model."""

    def __init__(
        self,
        p: float | None,
        after: Globs,
        include: Globs,
        exclude: Globs,
        units: str | None,
        sampler: str | None,
    ) -> None:
        self.p = None if p is None else check_number("p", p, 0, 1)
        self.after = as_globs("after", after)
        self.include = as_globs("include", include)
        self.exclude = as_globs("exclude", exclude)
        check_choice("units", units, UNITS)
        check_choice("sampler", sampler, SAMPLERS)
        self.units = units
        self.sampler = sampler
        if self.after is not None and p is None:
            raise RefusalError(
                "after needs a rate p, as there is no dropout layer to take one from."
            )

    def apply(self, model: nn.Module) -> Injection:
        injection = Injection("replaced" if self.after is None else "was added behind")
        try:
            if self.after is None:
                self._replace(model, injection)
            else:
                self._add(model, self.after, injection)
            self._warn(model, injection)
        except BaseException:  # The user may have turned warnings into errors.
            injection.remove()
            raise
        return injection

    def _select(self, modules: dict[str, nn.Module], kind: str) -> set[nn.Module]:
        """A shared module is included, or excluded, through any of its names."""
        names = modules.keys()
        included = names if self.include is None else matching("include", self.include, names, kind)
        excluded = matching("exclude", self.exclude or [], names, kind)
        return {modules[name] for name in included} - {modules[name] for name in excluded}

    def _add(self, model: nn.Module, after: list[str], injection: Injection) -> None:
        modules: dict[str, nn.Module] = {}
        for path, module in model.named_modules(remove_duplicate=False):
            if name := plain_name(path):
                modules.setdefault(name, module)  # A wrapper has the name of what it wraps.
        chosen = {modules[name] for name in matching("after", after, modules, "module")}
        chosen &= self._select(modules, "module")
        for name, module in modules.items():
            if module in chosen and isinstance(module, RecursiveScriptModule):
                injection.skipped[name] = "TorchScript"
            elif module in chosen:
                chosen.remove(module)
                layer = EvolutionalDropout(self.p or 0, units=self.units, sampler=self.sampler)
                injection.layers[name] = layer
                hook = module.register_forward_hook(DropoutHook(name, layer).evolutional_dropout)
                injection._undo.append(hook.remove)

    def _replace(self, model: nn.Module, injection: Injection) -> None:
        paths = dict(model.named_modules(remove_duplicate=False))
        dropouts = {path: m for path, m in paths.items() if path and isinstance(m, _DropoutNd)}
        chosen = self._select({plain_name(p): m for p, m in dropouts.items()}, "dropout layer")
        replaced: set[nn.Module] = set()
        for path, module in dropouts.items():
            if type(module) not in FORWARDS:
                injection.skipped[plain_name(path)] = type(module).__name__
            elif module not in chosen:
                injection.skipped[plain_name(path)] = "not selected"
            elif module not in replaced:
                replaced.add(module)
                injection.layers[plain_name(path)] = self._stand_in(module, injection)
        for path, other in model.named_modules():
            if isinstance(other, nn.MultiheadAttention | nn.RNNBase) and other.dropout > 0:
                injection.skipped[plain_name(path)] = "a built-in rate, not a layer"
            elif "Dropout" in getattr(other, "original_name", ""):  # The class before scripting.
                injection.skipped[plain_name(path)] = "TorchScript"

    def _stand_in(self, module: _DropoutNd, injection: Injection) -> StandIn:
        p = module.p if self.p is None else self.p
        units = self.units or (None if type(module) is nn.Dropout else "channel")
        injection._undo.append(partial(_restore_rate, module, module.p, p))
        layer = StandIn(module, p, units, self.sampler)
        injection._undo.append(replace_forward(module, layer))
        return layer

    def _warn(self, model: nn.Module, injection: Injection) -> None:
        rates = [layer.p for layer in injection.layers.values() if layer.p > 0]
        has_own = any(isinstance(m, EvolutionalDropout) and m.p > 0 for m in model.modules())
        if rates and min(rates) < _LOWEST_QUIET_RATE and self.sampler == "multinomial":
            message = (
                f"At p={min(rates):g}, multinomial masks have about {1 / min(rates):.0f} times the "
                'variance of standard dropout; sampler="bernoulli" keeps the usual strength.'
            )
        elif rates or has_own:
            return
        elif injection.layers:
            message = "Evolutional dropout will do nothing, as every rate is 0; give it a rate p."
        else:
            message = (
                "Evolutional dropout will do nothing, as it found no dropout layer to replace; "
                "name the modules to put it behind with after=[...] and p."
            )
        warnings.warn(message, stacklevel=4)


def _restore_rate(module: _DropoutNd, own: float, given: float) -> None:
    if module.p == given:  # Otherwise a schedule has set the rate, and that one stays.
        module.p = own


def inject_evolutional_dropout(
    model: nn.Module,
    p: float | None = None,
    *,
    after: Globs = None,
    include: Globs = None,
    exclude: Globs = None,
    units: str | None = None,
    sampler: str | None = None,
) -> Injection:
    """Make the model's dropout layers evolutional, and return a handle with `.remove()`.

    The modules keep their classes. A glob that matches nothing is an error. A layer's `inplace`
    is ignored. Unlike the callback, this seeds nothing. Print the handle to see what was replaced.

    Args:
        p: One rate for every layer. By default each keeps its own.
        after: Globs on module names. Add dropout behind these instead of replacing; needs `p`.
            Of a tuple, such as an LSTM's output, the first item is masked.
        include: Globs on module names. Only these are changed.
        exclude: Globs on module names. These are left alone.
        units: As in `EvolutionalDropout`. By default `"channel"` for `Dropout1d/2d/3d`.
        sampler: As in `EvolutionalDropout`. By default `"bernoulli"`.
    """
    return Surgery(p, after, include, exclude, units, sampler).apply(model)

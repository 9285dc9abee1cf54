"""Any module as one ONNX file, whose rounded weights are packed integers."""

import logging
import math
import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.utils._pytree import tree_leaves, tree_map_only

from lightning_sdr._checks import check_choice
from lightning_sdr._errors import RefusalError
from lightning_sdr._names import some_names
from lightning_sdr._output import check_free, writing
from lightning_sdr.formats import adapters
from lightning_sdr.formats.floats import in_float32, round_weights
from lightning_sdr.formats.integers import IntegerWeight, integer_weights
from lightning_sdr.formats.torchao import held_integers, is_integers
from lightning_sdr.noise.model import shards
from lightning_sdr.noise.model.memory import untracked
from lightning_sdr.noise.model.selection import Globs, unwrapped
from lightning_sdr.noise.rules.base import NoiseRule

# Protocol buffers, and so a single ONNX file, can hold no more.
_MAX_BYTES = 2**31 - 2**24
# With any other value, the exporter would not give one file that holds its weights.
_FIXED_OPTIONS = {
    "f": None,
    "dynamo": True,
    "export_params": True,
    "external_data": False,
    "keep_initializers_as_inputs": False,
}


@dataclass(frozen=True)
class OnnxReport:
    """What `to_onnx` wrote.

    Attributes:
        floats: The rounded weights that the file stores as floats, since no integers give them.
        int8_layers: The weights that multiply in integers.
        difference: With `int8_activations`, |file − model| / |model| on the example, in the
            Euclidean norm, for the output in which that is largest.
    """

    floats: list[str]
    int8_layers: list[str]
    difference: float | None

    def on_int8(self) -> str:
        return (
            f"{len(self.int8_layers)} weights multiply in integers, and on the example the file's "
            f"output is {self.difference:.2%} from the model's"
        )


def to_onnx(
    model: nn.Module,
    rule: NoiseRule,
    path: str | os.PathLike[str],
    args: Any,
    *,
    int8_activations: bool = False,
    include: Globs = None,
    exclude: Globs = None,
    **export: Any,
) -> OnnxReport:
    """Write `model` as one ONNX file, with its weights rounded and packed as integers.

    The file computes the rounded model's `forward` in evaluation mode and in float32. The model
    is left as it was. With several processes, only the first one writes.

    Args:
        model: Any module that `torch.onnx.export` can trace.
        rule: The `Rounding` that it was trained with.
        path: A new file.
        args: An example of the inputs of `forward`, as for `torch.onnx.export`.
        int8_activations: Linear layers multiply in integers, with their inputs rounded to 8 bits
            at run time. That is faster and not exact, so the file is run once in ONNX Runtime, and
            its difference from the model is logged and returned.
        include: Globs of the parameters to round, frozen ones too; by default all matrices.
        exclude: Globs of those to leave exact.
        **export: Options of `torch.onnx.export`, such as `dynamic_shapes` and `input_names`.

    Returns:
        A report. Its `floats` names the rounded weights that are stored as floats, its
        `int8_layers` those that multiply in integers, and its `difference` is the relative error.
    """
    return write_file(model, [(rule, include, exclude)], path, args, int8_activations, export)


def write_file(
    model: nn.Module,
    selections: Sequence[tuple[NoiseRule, Globs, Globs]],
    path: str | os.PathLike[str],
    args: Any,
    int8_activations: bool,
    export: Mapping[str, Any],
) -> OnnxReport:
    """`to_onnx`, for several rules that each have an `include` and an `exclude`."""
    model = unwrapped(model)
    if not isinstance(path, str | os.PathLike):
        raise RefusalError(f"path must name a new file, got {type(path).__name__}.")
    if writes := shards.rank() == 0:
        check_free(Path(path))
    check_installed(int8_activations)
    _check_exportable(model, export)
    _check_size(model)
    weights = held_integers(model)
    with _borrowed(model):
        rounded: list[str] = []
        for rule, include, exclude in selections:
            weights += integer_weights(model, rule, include=include, exclude=exclude, strict=False)
            rounded += round_weights(model, rule, include=include, exclude=exclude)
        weights = _without_torchao(model, weights)
        content, report = convert(model.float(), rounded, weights, args, int8_activations, export)
    if writes:
        with writing(Path(path)) as stream:
            stream.write(content)
    if report.floats:
        warnings.warn(
            f"{path} stores {some_names(list(map(repr, report.floats)))} as rounded floats, since "
            "no integers and scales give those values.",
            stacklevel=3,
        )
    if int8_activations:
        logging.getLogger(__name__).warning("%s: %s.", path, report.on_int8())
    return report


def check_installed(int8_activations: bool) -> None:
    check_choice("int8_activations", int8_activations, (False, True))
    needed = ["onnx", "onnxscript", *(["onnxruntime"] if int8_activations else [])]
    if missing := [package for package in needed if not find_spec(package)]:
        raise RefusalError(f"This ONNX file needs more packages: pip install {' '.join(missing)}.")


def _check_exportable(model: nn.Module, export: Mapping[str, Any]) -> None:
    for option, value in _FIXED_OPTIONS.items():
        if export.get(option, value) != value:
            raise RefusalError(
                f"to_onnx writes one file that holds its weights, so leave out {option}="
                f"{export[option]!r}."
            )
    if any(isinstance(parameter, DTensor) for parameter in model.parameters()):
        raise RefusalError(
            "to_onnx cannot trace a sharded model; load its checkpoint in one process first."
        )


def _check_size(model: nn.Module) -> None:
    if 4 * sum(tensor.numel() for tensor in (*model.parameters(), *model.buffers())) > _MAX_BYTES:
        raise RefusalError(
            "The model is above ONNX's limit of 2 GiB as float32; use another format."
        )


@contextmanager
def _borrowed(model: nn.Module) -> Iterator[None]:
    """Put the model in evaluation mode, and afterwards undo whatever the block did to it.

    A deep copy would do, but many models hold something that cannot be copied.
    """

    def reset(table: dict[str, Any], entries: dict[str, Any]) -> None:
        table.clear()
        table.update(entries)

    model.state_dict()  # A plain loop's `WeightNoise` brings BatchNorm up to date at this call.
    with ExitStack() as undo, untracked(), torch.random.fork_rng(devices=[]):
        for module in model.modules():
            undo.callback(setattr, module, "training", module.training)
            for table in (vars(module), module._parameters, module._buffers):
                if isinstance(table, dict):  # TorchScript keeps its own.
                    undo.callback(reset, table, dict(table))
        for buffer in model.buffers():
            undo.callback(setattr, buffer, "data", buffer.data)
            buffer.data = buffer.data.clone()
        # Parameters are rounded where they lie, since other tensors may be views of them.
        for parameter in model.parameters():
            if not is_integers(parameter):
                undo.callback(setattr, parameter, "grad", parameter.grad)
                undo.callback(setattr, parameter, "data", parameter.data)
                undo.callback(parameter.data.copy_, parameter.data.to("cpu", copy=True))
                parameter.grad = None
        model.eval()
        yield


def _without_torchao(model: nn.Module, weights: list[IntegerWeight]) -> list[IntegerWeight]:
    """Put floats in place of torchao's tensors, which the exporter cannot trace."""
    plain = []
    for weight in weights:
        if is_integers(weight.parameter):
            weight = replace(weight, parameter=nn.Parameter(weight.values()))
            for path, _, key in (name.rpartition(".") for name in weight.names):
                setattr(model.get_submodule(path), key, weight.parameter)
        plain.append(weight)
    return plain


def convert(
    model: nn.Module,
    rounded: Sequence[str],
    weights: Sequence[IntegerWeight],
    args: Any,
    int8_activations: bool,
    export: Mapping[str, Any],
) -> tuple[bytes, OnnxReport]:
    """Return the file of a float32 model whose parameters of the `rounded` names are so already."""
    from lightning_sdr.formats import _onnx_graph

    _check_size(model)
    by_id = {id(weight.parameter): weight for weight in weights}
    with_integers = {name for weight in weights for name in weight.names}
    with ExitStack() if adapters.unmerged(model) else adapters.unwrapped_layers(model):
        program = _traced(model, args, export)
        records = {
            name: by_id[id(parameter)]
            for name, parameter in model.named_parameters(remove_duplicate=False)
            if id(parameter) in by_id
        }
        content, misfits, int8_layers = _onnx_graph.serialized(
            program.model_proto, records, int8_activations, export
        )
        example = program.exported_program.example_inputs
        difference = _difference(content, model, *example) if int8_activations else None
    floats = [name for name in rounded if name not in with_integers] + misfits
    return content, OnnxReport(floats, int8_layers, difference)


def _traced(model: nn.Module, args: Any, export: Mapping[str, Any]) -> Any:
    args, kwargs = tree_map_only(Tensor, in_float32, (args, export.get("kwargs")))
    # The optimiser runs later, when it can no longer fold the rounded weights off their grid.
    options = {"verbose": False, **export, "kwargs": kwargs, "dynamo": True, "optimize": False}
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore", category=FutureWarning), torch.no_grad():
            # torch says this of any axis that two inputs share.
            warnings.filterwarnings("ignore", "# The axis name: .* will not be used")
            return torch.onnx.export(model, args, **options)
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise RefusalError(
            f"torch.onnx.export cannot trace {type(model).__name__}.forward on these args: {cause}"
        ) from error


@torch.no_grad()
def _difference(content: bytes, model: nn.Module, args: Any, kwargs: Any) -> float:
    import onnxruntime  # type: ignore[import-untyped]

    def tensors(tree: object) -> list[Tensor]:
        return [leaf.detach().cpu() for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]

    session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
    inputs = zip(session.get_inputs(), tensors((args, kwargs)), strict=True)
    outputs = session.run(None, {entry.name: tensor.numpy() for entry, tensor in inputs})
    distances = []
    for output, expected in zip(outputs, tensors(model(*args, **kwargs)), strict=True):
        got, expected = torch.tensor(output).double(), expected.double()
        if got.shape != expected.shape:  # As when a detector finds one box more.
            return math.inf
        # A masked logit is infinite in both.
        error = (got - expected).where(got != expected, 0).norm()
        distances.append(error / expected.nan_to_num(0, 0, 0).norm() if error else error)
    return torch.stack(distances).max().item()

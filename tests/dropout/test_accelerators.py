"""The torch form for accelerators: on each that is here, and on a CPU that poses as one."""

import copy
from types import SimpleNamespace

import pytest
import torch
from lightning.pytorch import LightningModule
from scipy import stats
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data import DataLoader

from lightning_sdr import EvolutionalDropoutCallback
from lightning_sdr._triton import SWITCH
from lightning_sdr.dropout import (
    DataDependentDropout,
    EvolutionalDropout,
    MultinomialDropout,
    dense,
)
from lightning_sdr.dropout.intervals import RANDOM_RANGE, interval_ends, random_integers
from lightning_sdr.dropout.sparse import drawing_device
from tests.dropout.laws import ALPHA, assert_right_law, fit_to_multinomial, seeded_pass
from tests.helpers import (
    ACCELERATORS,
    Operations,
    cuda_must_not_synchronise,
    on_accelerators,
    quiet_trainer,
)

samplers = pytest.mark.parametrize("sampler", ["multinomial", "bernoulli"])
compiling = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")


@pytest.fixture(params=["cpu", *ACCELERATORS])
def accelerator(request, monkeypatch):
    monkeypatch.setenv(SWITCH, "0")
    if request.param == "cpu":
        monkeypatch.setattr(torch.Tensor, "is_cpu", False, raising=False)
        monkeypatch.delattr(dense, "alias_table")
    return request.param


@samplers
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("shape", "most"),
    # Over 32,767 draws, the counts are centred so that they still fit in two bytes.
    [((128, 512), 32), ((16, 128, 768), 32), ((100, 456, 8, 8), 32), ((100, 168, 32, 32), 42)],
)
def test_forward_and_backward_launch_little_and_never_wait(sampler, dtype, shape, most):
    x = torch.empty(shape, dtype=dtype, device="meta", requires_grad=True)
    with Operations() as operations:
        torch.autograd.grad(EvolutionalDropout(sampler=sampler)(x), x, torch.empty_like(x))
    assert 10 < len(operations.launched) <= most
    assert not operations.waits


@samplers
def test_masks_have_the_right_law(sampler, accelerator):
    assert_right_law(EvolutionalDropout(sampler=sampler), sampler, accelerator)


def test_counts_are_multinomial_around_dead_units(accelerator):
    probabilities = torch.tensor([0, 0.4, 0.05, 0, 0, 0.25, 0.3, 0])
    layer, live = MultinomialDropout(probabilities=probabilities, k=4), probabilities > 0
    masks = layer.to(accelerator)(torch.ones(60_000, 8, device=accelerator)).cpu()
    assert masks[:, ~live].eq(1).all()
    counts = (masks * 4 * probabilities)[:, live]
    assert fit_to_multinomial(counts, 4, [0.4, 0.05, 0.25, 0.3]) > ALPHA
    assert fit_to_multinomial(counts, 4, [0.38, 0.05, 0.27, 0.3]) < ALPHA


@pytest.mark.parametrize("n_units", [1, 7, 300_000])
def test_every_live_unit_gets_its_share_of_the_range(n_units, accelerator):
    weights = (8 * torch.randn(n_units)).exp() * (torch.arange(n_units) % 3 != 1)
    probabilities = weights / weights.sum()
    ends = interval_ends(probabilities.to(accelerator)).cpu()
    widths = torch.cat([ends[:1], ends.diff()])
    assert widths.sum() == RANDOM_RANGE
    assert (widths > 0).equal(probabilities > 0)
    assert (
        widths.double() / RANDOM_RANGE - probabilities
    ).abs().sum() < 1e-6 + 5 * n_units / RANDOM_RANGE


def test_the_first_and_last_integer_of_an_interval_draw_its_unit(accelerator, monkeypatch):
    ends = [0, RANDOM_RANGE // 4 - 1, RANDOM_RANGE // 4, RANDOM_RANGE - 1]
    integers = torch.tensor(ends, device=accelerator)[:, None]
    monkeypatch.setattr(dense, "random_integers", lambda *_: integers)
    layer = MultinomialDropout(probabilities=[0, 1, 0, 3], k=1).to(accelerator)
    masks = layer(torch.ones(4, 4, device=accelerator)).cpu()
    torch.testing.assert_close(masks, torch.tensor([[1.0, 4, 1, 0]] * 2 + [[1, 0, 1, 4 / 3]] * 2))


@samplers
@pytest.mark.parametrize("value", [0.0, float("inf"), float("nan")])
def test_a_silent_or_overflowed_batch_passes_unchanged(sampler, value, accelerator):
    x = torch.full((8, 6), value, device=accelerator)
    assert seeded_pass(EvolutionalDropout(sampler=sampler), x)[1].eq(1).all()


@pytest.mark.parametrize("k", [32_767, 200_000])
def test_large_counts_survive_in_two_bytes(k, accelerator):
    probabilities = torch.tensor([0.99999, 0.0, 0.00001], device=accelerator)
    layer = MultinomialDropout(probabilities=probabilities, k=k)
    masks, gradient = seeded_pass(layer, torch.ones(3, 3, device=accelerator))
    assert gradient.equal(masks)
    assert (masks * k * probabilities).round().sum(1).tolist() == [k] * 3
    counts = dense.multinomial_mask(probabilities, k, 3).counts
    assert counts.untyped_storage().nbytes() == 2 * 9


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_moments_are_taken_in_float32(dtype, accelerator):
    x = (torch.randn(16, 5, 3, 3) * torch.logspace(-4, 3, 5).view(5, 1, 1)).to(dtype)
    layer = EvolutionalDropout(units="channel")
    assert layer(x.to(accelerator)).dtype == dtype
    roots = x.double().square().mean((0, 2, 3)).sqrt()
    expected = (roots / roots.sum()).float()
    torch.testing.assert_close(layer.probabilities.cpu(), expected, atol=0, rtol=1e-4)


class Strict(TorchDispatchMode):
    """Refuses what MPS lacks, and what CUDA refuses in deterministic mode."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result, name = function(*args, **kwargs or {}), function.overloadpacket.__name__
        assert getattr(result, "dtype", None) != torch.float64
        assert name != "cumsum" or not result.is_floating_point()
        assert name != "random_"
        assert name != "randint" or args[0] < 2**31
        return result


@samplers
def test_only_portable_operations_are_used(sampler):
    with Strict():
        seeded_pass(EvolutionalDropout(sampler=sampler), torch.empty(8, 32, device="meta"))


@samplers
@on_accelerators
def test_deterministic_mode_repeats_its_masks(sampler, device):
    torch.use_deterministic_algorithms(True)
    layer, x = EvolutionalDropout(sampler=sampler), torch.randn(64, 5000, device=device)
    torch.testing.assert_close(seeded_pass(layer, x), seeded_pass(layer, x), atol=0, rtol=0)


@pytest.mark.cuda
@samplers
def test_cuda_never_synchronises(sampler):
    x = torch.randn(64, 512, device="cuda", requires_grad=True)
    with cuda_must_not_synchronise():
        EvolutionalDropout(sampler=sampler)(x).sum().backward()
    assert x.grad.eq(0).any()


@samplers
def test_compiles_to_one_graph(sampler):
    torch.compiler.reset()
    layer = torch.compile(EvolutionalDropout(sampler=sampler), fullgraph=True, backend="aot_eager")
    assert seeded_pass(layer, torch.empty(8, 32, device="meta"))[1].shape == (8, 32)


def test_compiled_integers_are_uniform_even_from_a_float_s_bits(monkeypatch):
    monkeypatch.setattr(torch.compiler, "is_compiling", lambda: True)
    monkeypatch.setattr(torch, "randint", lambda high, size, **_: (torch.rand(size) * high).long())
    integers = random_integers((100, 1000), torch.device("cpu")).flatten()
    for shift in (0, 6, 12, 18, 24):
        assert stats.chisquare((integers >> shift & 63).bincount(minlength=64)).pvalue > ALPHA
    assert integers.max() < RANDOM_RANGE


@compiling
@samplers
@on_accelerators
def test_compiled_masks_have_the_right_law(sampler, device):
    torch.compiler.reset()
    assert_right_law(torch.compile(EvolutionalDropout(sampler=sampler)), sampler, device)


@samplers
@on_accelerators
@pytest.mark.parametrize("weights", [None, [1, 2, 3, 4]])
def test_sparse_masks_are_unbiased(sampler, weights, device):
    try:
        x = torch.ones(20_000, 4).to_sparse().to(device)
    except NotImplementedError:
        pytest.skip("this torch has no sparse tensors on that device")
    layer = MultinomialDropout(probabilities=weights, sampler=sampler).to(device)
    noisy = layer(x).cpu().to_dense()
    assert noisy.eq(0).any()
    torch.testing.assert_close(noisy.mean(0), torch.ones(4), atol=0.07, rtol=0)


def test_sparse_masks_for_mps_are_drawn_on_the_cpu():
    for device, expected in [("mps", "cpu"), ("cuda:1", "cuda:1")]:
        assert str(drawing_device(SimpleNamespace(device=torch.device(device)))) == expected


@pytest.mark.filterwarnings("ignore:.*copying from a non-meta parameter")
@pytest.mark.parametrize("device", ["meta", *ACCELERATORS])
def test_loaded_probabilities_arrive_where_the_layer_is(device):
    saved = DataDependentDropout.from_data(torch.rand(5, 3)).state_dict()
    with torch.device(device):
        built_there = DataDependentDropout()
    for layer in [built_there, copy.deepcopy(DataDependentDropout().to(device).half())]:
        layer.load_state_dict(saved)
        assert layer.probabilities.device.type == device
        assert layer.probabilities.dtype == torch.float32


class Compiled(LightningModule):
    def __init__(self, **options):
        super().__init__()
        torch.compiler.reset()
        self.net = nn.Sequential(nn.Dropout(), nn.Linear(4, 1))
        self.net.compile(**options)

    def training_step(self, x):
        return self.net(x).square().mean()

    def validation_step(self, x):
        self.net(x)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)


def probabilities_after_a_fit(model, accelerator="cpu"):
    callback = EvolutionalDropoutCallback()
    loader = DataLoader([torch.arange(1.0, 5).repeat(8, 1)] * 5, batch_size=None)
    quiet_trainer(callback, accelerator=accelerator).fit(model, loader, loader)
    return callback.probabilities["net.0"].cpu()


def test_probabilities_outlive_a_graph_that_reuses_its_outputs():
    outputs = []

    def recording(graph, inputs):
        def replay(*arguments):
            results = graph(*arguments)
            outputs.extend(results)
            return results

        return replay

    model = Compiled(backend=recording)
    model.on_validation_start = lambda: [output.data.zero_() for output in outputs]
    probabilities = probabilities_after_a_fit(model)
    assert outputs
    torch.testing.assert_close(probabilities, torch.arange(1, 5) / 10)


@compiling
@pytest.mark.cuda
def test_probabilities_outlive_cuda_graphs():
    probabilities = probabilities_after_a_fit(Compiled(mode="reduce-overhead"), "cuda")
    torch.testing.assert_close(probabilities, torch.arange(1, 5) / 10)

"""The fused kernels, in Triton's interpreter and on CUDA, against the torch form and the law."""

import warnings

import numpy as np
import pytest
import torch
from scipy import stats
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint

from benchmarks.bench_dropout import count_launches
from lightning_sdr import _triton
from lightning_sdr.dropout import EvolutionalDropout, MultinomialDropout, fused
from lightning_sdr.dropout.inputs import is_plain
from lightning_sdr.dropout.probabilities import keep_probabilities
from lightning_sdr.dropout.units import split_axes
from tests.dropout.laws import ALPHA, assert_right_law, fit_to_multinomial, seeded_pass
from tests.helpers import Operations
from tests.kernels import KERNEL_DEVICES, launches, torch_form

samplers = pytest.mark.parametrize("sampler", ["multinomial", "bernoulli"])


@pytest.fixture(params=KERNEL_DEVICES)
def device(request):
    """A device on which the kernels have passed their check."""
    device = torch.empty(0, device=request.param).device
    assert all(kernels.usable(device) for kernels in fused._KERNELS.values())
    return device


def fused_pass(layer, x):
    with launches() as names:
        results = seeded_pass(layer, x)
    assert names.count("apply_counts") == 2
    return results


def channels_last(x):
    return x.movedim(1, -1).contiguous().movedim(-1, 1)


def transposed(x):
    return x.transpose(0, 1).contiguous().transpose(0, 1)


def unaligned(x):
    return torch.cat([x.new_zeros(1), x.flatten()])[1:].view_as(x)


def sliced(x):
    return torch.cat([x, x], -1)[..., : x.shape[-1]]


def assert_like_the_torch_form(x, units, sampler, p=0.5):
    """The probabilities agree, and each mask is a whole count over the count's mean."""
    layer, oracle = (EvolutionalDropout(p, units=units, sampler=sampler) for _ in range(2))
    noisy, mask = fused_pass(layer, x)
    with torch_form():
        oracle(x)
    torch.testing.assert_close(layer.probabilities, oracle.probabilities, atol=0, rtol=1e-4)
    assert noisy.equal(x * mask)

    axes = split_axes(x.shape, units)
    k = max(1, round(axes.n_units * (1 - p)))
    mask = mask.reshape(axes.n_rows, axes.n_units, -1)
    assert mask.eq(mask[..., :1]).all()
    chances = oracle.probabilities.double()
    means = (
        keep_probabilities(chances, k, (1 - p) / (1 + p)) if sampler == "bernoulli" else k * chances
    )
    counts = (mask[..., 0] * means)[:, chances > 0]
    assert mask[:, chances == 0].eq(1).all()
    torch.testing.assert_close(counts, counts.round(), atol=0, rtol=2e-3)
    if sampler == "bernoulli":
        expected = axes.n_rows * means[chances > 0].sum()
        assert counts.round().max() == 1
        assert abs(counts.sum() - expected) < 3 * expected**0.5
    else:
        assert counts.round().sum(1).eq(k).all()
    return noisy


def uneven(shape, device):
    return (torch.randn(shape) * torch.randn(shape[1:]).exp()).to(device)


@samplers
@pytest.mark.parametrize(
    ("shape", "units", "layout"),
    [
        ((9, 1), None, torch.clone),
        ((70, 131), None, unaligned),
        ((3, 9001), None, torch.clone),
        ((1100, 7), None, transposed),
        ((5, 7, 48), None, transposed),
        ((5, 7, 48), None, sliced),
        ((5, 7, 6), None, channels_last),
        ((6, 5, 3, 7), None, torch.clone),
        ((6, 5, 3, 7), None, channels_last),
        ((6, 10, 7, 7), "channel", torch.clone),
        ((6, 10, 7, 7), "channel", channels_last),
        ((6, 10, 1, 1), "channel", sliced),
        ((2, 6, 2100), "channel", torch.clone),
        ((4, 6, 2, 3, 5), "channel", channels_last),
    ],
)
def test_every_layout_agrees_with_the_torch_form(sampler, shape, units, layout, device):
    x = layout(uneven(shape, device))
    noisy = assert_like_the_torch_form(x, units, sampler)
    if layout is channels_last and len(shape) > 3:
        assert noisy.stride() == x.stride()


@samplers
def test_random_shapes_rates_and_dead_units_agree_with_the_torch_form(sampler, device):
    for _ in range(8):
        rows, width, inner = (int(2 + most * torch.rand(()) ** 2) for most in (60, 200, 9))
        x = uneven((rows, width, inner), device) * (torch.arange(width, device=device) % 4)[:, None]
        assert_like_the_torch_form(x, "channel", sampler, p=0.05 + 0.9 * float(torch.rand(())))


def test_more_parts_than_the_table_adds_at_once(device):
    assert_like_the_torch_form(uneven((400, 130), device), None, "bernoulli")


def test_a_program_that_sums_several_tiles(device, monkeypatch):
    monkeypatch.setattr("lightning_sdr.dropout.kernels.moments._PROGRAMS", 4)
    assert_like_the_torch_form(uneven((3, 6, 2100), device), "channel", "bernoulli")


@pytest.mark.parametrize("k", [1, 7, 39, 50])
def test_keep_chances_match_the_sort_over_twelve_orders_of_magnitude(k, device):
    layer = MultinomialDropout(probabilities=torch.logspace(0, -12, 40), k=k, sampler="bernoulli")
    _, mask = fused_pass(layer.to(device), torch.ones(200, 40, device=device))
    keep = keep_probabilities(layer.probabilities.double(), k, min(1, k / (80 - k))).float()
    torch.testing.assert_close(mask.amax(0)[keep > 0.05], 1 / keep[keep > 0.05])


@samplers
def test_masks_have_the_right_law(sampler, device):
    assert_right_law(EvolutionalDropout(sampler=sampler), sampler, device)


def test_counts_are_multinomial_around_dead_units(device):
    probabilities = torch.tensor([0, 0.4, 0.05, 0, 0, 0.25, 0.3, 0, 0])
    layer, live = MultinomialDropout(probabilities=probabilities, k=3), probabilities > 0
    masks = fused_pass(layer.to(device), torch.ones(20_000, 9, device=device))[1].cpu()
    assert masks[:, ~live].eq(1).all()
    counts = (masks * 3 * probabilities)[:, live]
    assert fit_to_multinomial(counts, 3, [0.4, 0.05, 0.25, 0.3]) > ALPHA
    assert fit_to_multinomial(counts, 3, [0.38, 0.05, 0.27, 0.3]) < ALPHA


def test_bernoulli_patterns_have_the_chances_of_independent_units(device):
    keep = torch.tensor([1, 1 / 3, 0.75, 0.6, 0.4, 1 / 3])  # The floor is 1/3.
    weights = [20, 0.2, 0.75, 0.6, 0.4, 0.05]
    layer = MultinomialDropout(probabilities=weights, k=3, sampler="bernoulli")
    kept = fused_pass(layer.to(device), torch.ones(20_000, 6, device=device))[1].cpu() > 0
    assert kept[:, 0].all()
    bits = 2 ** torch.arange(5)
    seen = (kept[:, 1:] * bits).sum(1).bincount(minlength=32)
    chances = keep[1:].where(torch.arange(32)[:, None] & bits > 0, 1 - keep[1:]).double().prod(1)
    assert stats.chisquare(seen, chances / chances.sum() * len(kept)).pvalue > ALPHA


@samplers
def test_rows_units_and_calls_are_independent(sampler, device):
    layer, x = MultinomialDropout(sampler=sampler), torch.ones(150, 300, device=device)
    masks = torch.cat([layer(x), layer(x)]).cpu()
    for matrix in (masks, masks.T):
        assert (torch.corrcoef(matrix) - torch.eye(300)).abs().max() < 6 / 300**0.5


def philox(seed, first, second):
    """Philox 4×32 with ten rounds, from the paper of Salmon and others (2011)."""
    low, words = 2**32 - 1, [first, second, 0 * first, 0 * first]
    a, b, c, d = (word.astype(np.uint64) for word in words)
    keys = [seed & low, seed >> 32]
    for _ in range(10):
        left, right = a * np.uint64(0xD2511F53), c * np.uint64(0xCD9E8D57)
        a, b, c, d = right >> 32 ^ b ^ keys[0], right & low, left >> 32 ^ d ^ keys[1], left & low
        keys = [keys[0] + 0x9E3779B9 & low, keys[1] + 0xBB67AE85 & low]
    return np.stack([a, b, c, d], -1).astype(object)


@samplers
def test_every_count_equals_that_of_a_plain_loop(sampler, device):
    shares, n_rows, k = np.array([1, 0, 8, 2, 1, 0, 3, 1]) / 16, 600, 2
    layer = MultinomialDropout(probabilities=shares.tolist(), k=k, sampler=sampler).to(device)
    masks = fused_pass(layer, torch.ones(n_rows, 8, device=device))[1].cpu().numpy()
    torch.manual_seed(1)
    seed, rows = int(torch.randint(2**62, (1,), device=device)), np.arange(n_rows)
    means = k * shares
    if sampler == "bernoulli":
        means = means.clip(1 / 7)  # The floor at a rate of 3/4.
        words = np.hstack([philox(seed, 0 * rows + four, rows) for four in range(2)])
        counts = words // 4 < means * 2**30
    else:
        counts = np.zeros((n_rows, 8))
        for row, (a, b, c, d) in enumerate(philox(seed, rows, 0 * rows)):
            for word in (a << 32 | c, b << 32 | d):
                counts[row, np.searchsorted(shares.cumsum(), word / 2**64, side="right")] += 1
    assert ((masks * means).round() == counts)[:, shares > 0].all()


def test_fixed_probabilities_find_their_units_in_channels_last(device):
    weights = torch.zeros(3, 2, 4)
    weights[1, 0, 2] = weights[2, 1, 0] = 1
    layer = MultinomialDropout(probabilities=weights, k=1).to(device)
    masks = fused_pass(layer, channels_last(torch.ones(5, 3, 2, 4, device=device)))[1].cpu()
    assert masks.ne(1).eq(weights > 0).all()


def test_large_counts_survive_in_two_bytes(device):
    probabilities, k = torch.tensor([0.999, 0.0, 0.001], device=device), 33_000
    layer, saved = MultinomialDropout(probabilities=probabilities, k=k), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        masks, gradient = fused_pass(layer, torch.ones(2, 3, device=device))
    assert gradient.equal(masks)
    assert (masks * k * probabilities).round().sum(1).tolist() == [k] * 2
    assert masks[:, 1].eq(1).all()
    assert sum(t.untyped_storage().nbytes() for t in saved) == 2 * 6 + 4 * 3


@samplers
@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, inside the interpreter.
@pytest.mark.parametrize("value", [0.0, float("inf"), float("nan"), 1e30])
def test_a_silent_or_overflowed_batch_passes_unchanged(sampler, value, device):
    x, layer = torch.randn(8, 6, device=device) * bool(value), EvolutionalDropout(sampler=sampler)
    x[2, 3] = value
    noisy, mask = fused_pass(layer, x)
    torch.testing.assert_close(noisy, x, atol=0, rtol=0, equal_nan=True)
    assert mask.eq(1).all()
    assert layer.probabilities.eq(0).all()


@samplers
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_is_float32_rounded_once(sampler, dtype, device):
    x = (torch.randn(16, 60) * torch.logspace(-4, 3, 60)).to(device, dtype)
    layer = EvolutionalDropout(sampler=sampler)
    # The interpreter truncates to bfloat16, and a GPU may order the sums by dtype.
    rtol = 0 if (dtype, device.type) == (torch.float16, "cpu") else torch.finfo(dtype).eps
    for ours, exact in zip(fused_pass(layer, x), fused_pass(layer, x.float()), strict=True):
        torch.testing.assert_close(ours, exact.to(dtype), atol=0, rtol=rtol)


@samplers
def test_autocast_and_deterministic_mode_change_nothing(sampler, device):
    layer, x = EvolutionalDropout(sampler=sampler), uneven((16, 50), device)
    plain = fused_pass(layer, x)
    torch.use_deterministic_algorithms(True)
    with torch.autocast(device.type, torch.bfloat16):
        torch.testing.assert_close(fused_pass(layer, x), plain, atol=0, rtol=0)


@samplers
@pytest.mark.parametrize("layout", [torch.clone, channels_last])
def test_the_output_can_be_overwritten_and_any_gradient_is_masked(sampler, layout, device):
    x = layout(torch.rand(8, 3, 2, 5, device=device) + 1).requires_grad_()
    noisy, upstream = EvolutionalDropout(sampler=sampler)(x), transposed(torch.randn_like(x))
    mask = (noisy / x).detach()
    noisy.mul_(2).backward(upstream)
    torch.testing.assert_close(x.grad, 2 * upstream * mask)


def test_a_gradient_that_has_no_memory(device):
    x = torch.randn(8, 6, device=device, requires_grad=True)
    EvolutionalDropout()(x).sgn().sum().backward()
    assert x.grad.eq(0).all()


@samplers
def test_batched_gradients_and_forward_mode(sampler, device):
    layer = EvolutionalDropout(sampler=sampler)
    x = (torch.rand(8, 6, device=device) + 1).requires_grad_()
    noisy, directions = layer(x), torch.randn(3, 8, 6, device=device)
    (batched,) = torch.autograd.grad(noisy, x, directions, is_grads_batched=True)
    torch.testing.assert_close(batched, directions * noisy / x)
    with warnings.catch_warnings(action="ignore"), forward_ad.dual_level():
        noisy, slope = forward_ad.unpack_dual(layer(forward_ad.make_dual(x, directions[0])))
    torch.testing.assert_close(slope, directions[0] * noisy / x)


@samplers
def test_second_derivatives(sampler, device):
    x = (torch.rand(8, 6, device=device) + 1).requires_grad_()
    noisy = EvolutionalDropout(sampler=sampler)(x)
    (gradient,) = torch.autograd.grad(noisy.square().sum(), x, create_graph=True)
    torch.testing.assert_close(torch.autograd.grad(gradient.sum(), x)[0], 2 * (noisy / x) ** 2)


@samplers
@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing_gives_the_same_gradients_from_the_first_use(
    sampler, reentrant, device, monkeypatch
):
    monkeypatch.setattr(fused._KERNELS[sampler == "bernoulli"], "_trusted", {})
    block = nn.Sequential(nn.Linear(6, 20), EvolutionalDropout(sampler=sampler)).to(device)
    x, gradients = torch.randn(8, 6, device=device, requires_grad=True), []
    for run in [lambda x: checkpoint(block, x, use_reentrant=reentrant), block]:
        torch.manual_seed(1)
        block.zero_grad()
        run(x).square().sum().backward()
        gradients.append([parameter.grad for parameter in block.parameters()])
    torch.testing.assert_close(*gradients, atol=0, rtol=0)


@pytest.mark.parametrize(("sampler", "expected"), [("multinomial", 6), ("bernoulli", 5)])
@pytest.mark.parametrize("layout", [torch.clone, channels_last])
@pytest.mark.parametrize("units", [None, "channel"])
def test_forward_and_backward_launch_little_and_never_wait(
    sampler, expected, layout, units, device
):
    x = layout(uneven((8, 6, 4, 4), device)).requires_grad_()
    with Operations() as operations:
        assert count_launches(EvolutionalDropout(units=units, sampler=sampler), x) == expected
    assert not operations.waits


def test_what_the_kernels_cannot_serve_takes_the_torch_form(device, monkeypatch):
    layer, x = EvolutionalDropout(), torch.rand(8, 6, device=device) + 1
    torch.compiler.reset()
    compiled = torch.compile(layer, fullgraph=True, backend="eager")
    gradient = torch.func.grad(lambda x: layer(x).sum())
    with launches() as names:
        outputs = [layer(x.double()), compiled(x), gradient(x)]
        make_fx(lambda x: outputs.append(is_plain(x)))(x)
        assert outputs.pop() is False
        with FakeTensorMode():
            MultinomialDropout()(torch.empty(8, 6, device=device))
        for limit, value in [("_MOST_UNITS", 5), ("_MOST_ELEMENTS", 47)]:
            with monkeypatch.context() as patch:
                patch.setattr(fused, limit, value)
                outputs.append(layer(x))
    assert not names
    assert all(output.eq(0).any() and output.isfinite().all() for output in outputs)


@samplers
@pytest.mark.parametrize("fault", ["wrong moments", "no draws", "later forward", "later backward"])
def test_a_faulty_kernel_gives_one_warning_and_the_right_law(sampler, fault, device, monkeypatch):
    from lightning_sdr.dropout import kernels

    def fail(*_):
        raise RuntimeError("the compiler failed")

    squares = kernels.partial_squares
    name, replacement = {
        "wrong moments": ("partial_squares", lambda x, tiling: squares(x + 1, tiling)),
        "no draws": ("draw_and_apply", lambda x, counts, *_: x * counts.zero_()),
        "later forward": ("draw_and_apply", fail),
        "later backward": ("apply_stored", fail),
    }[fault]
    monkeypatch.setattr(kernels, name, replacement)
    monkeypatch.setattr(_triton, "_reported", set())
    trusted = {device: True} if "later" in fault else {}
    monkeypatch.setattr(fused._KERNELS[sampler == "bernoulli"], "_trusted", trusted)
    with warnings.catch_warnings(record=True, action="always") as caught:
        for _ in range(2):
            assert_right_law(EvolutionalDropout(sampler=sampler), sampler, device)
    assert sum("kernels for evolutional dropout" in str(w.message) for w in caught) == 1


@pytest.mark.cuda
@samplers
@pytest.mark.parametrize(
    ("shape", "units"),
    [((16, 512, 768), None), ((100, 168, 32, 32), None), ((100, 168, 32, 32), "channel")],
)
def test_real_sizes_agree_with_the_torch_form(sampler, shape, units):
    assert_like_the_torch_form(torch.rand(shape, device="cuda") + 0.1, units, sampler)


@pytest.mark.cuda
@samplers
def test_a_cuda_graph_draws_new_masks_from_the_global_generator(sampler):
    layer, graph = EvolutionalDropout(sampler=sampler), torch.cuda.CUDAGraph()
    x = torch.rand(64, 512, device="cuda") + 1
    layer(x)
    with launches() as names, torch.cuda.graph(graph):
        noisy = layer(x)
    assert "apply_counts" in names
    replays = []
    for seed in (1, None, 1):
        if seed:
            torch.manual_seed(seed)
        graph.replay()
        replays.append(noisy.clone())
    assert not replays[0].equal(replays[1])
    assert replays[0].equal(replays[2])

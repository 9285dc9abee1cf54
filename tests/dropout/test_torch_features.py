"""The layer beside the rest of PyTorch: precisions, the compiler and checkpointing."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from lightning_sdr.dropout import EvolutionalDropout, MultinomialDropout
from tests.dropout.laws import assert_right_law, seeded_pass
from tests.helpers import Operations

samplers = pytest.mark.parametrize("sampler", ["multinomial", "bernoulli"])


@samplers
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_is_float32_rounded_once(sampler, dtype):
    # Squares of the large values overflow float16, and those of the small ones vanish in it.
    x = (torch.randn(16, 600) * torch.logspace(-4, 3, 600)).to(dtype)
    layer = EvolutionalDropout(sampler=sampler)
    for ours, exact in zip(seeded_pass(layer, x), seeded_pass(layer, x.float()), strict=True):
        assert ours.dtype == dtype
        assert ours.equal(exact.to(dtype))


@samplers
def test_double_precision_is_kept(sampler):
    x = torch.randn(16, 8, dtype=torch.float64)
    for layer in [
        EvolutionalDropout(sampler=sampler),
        MultinomialDropout(probabilities=torch.rand(8), sampler=sampler),
    ]:
        noisy, mask = seeded_pass(layer, x)
        assert noisy.equal(x * mask)


@samplers
def test_autocast_and_deterministic_mode_change_nothing(sampler):
    layer, x = EvolutionalDropout(sampler=sampler), torch.randn(16, 50)
    plain = seeded_pass(layer, x)
    torch.use_deterministic_algorithms(True)
    with torch.autocast("cpu", torch.bfloat16):
        torch.testing.assert_close(seeded_pass(layer, x), plain, atol=0, rtol=0)


@pytest.mark.parametrize("units", ["element", "channel"])
def test_channels_last_stays_channels_last(units):
    layer, x = EvolutionalDropout(units=units), torch.randn(4, 6, 5, 5)
    noisy, _ = seeded_pass(layer, x.to(memory_format=torch.channels_last))
    assert noisy.is_contiguous(memory_format=torch.channels_last)
    torch.testing.assert_close(noisy, seeded_pass(layer, x)[0], atol=1e-4, rtol=1e-4)


@samplers
@pytest.mark.parametrize("shape", [(8, 32), (2, 2**19)])
def test_no_value_is_read_on_the_host(sampler, shape):
    x = torch.randn(shape, requires_grad=True)
    with Operations() as operations:
        EvolutionalDropout(sampler=sampler)(x).sum().backward()
    assert not operations.waits


@pytest.mark.parametrize(("sampler", "most"), [("multinomial", 2), ("bernoulli", 1)])
@pytest.mark.parametrize("n_units", [100, 140_000])
def test_backward_keeps_at_most_two_bytes_an_element_and_four_a_unit(sampler, most, n_units):
    x, saved = torch.randn(3, n_units, requires_grad=True), []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda packed: packed):
        EvolutionalDropout(sampler=sampler)(x)
    assert sum(t.untyped_storage().nbytes() for t in saved) == most * x.numel() + 4 * n_units


@samplers
@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing_gives_the_same_gradients(sampler, reentrant):
    block = nn.Sequential(nn.Linear(6, 20), EvolutionalDropout(sampler=sampler), nn.Linear(20, 2))
    x, gradients = torch.randn(8, 6, requires_grad=True), []
    for run in [block, lambda x: checkpoint(block, x, use_reentrant=reentrant)]:
        torch.manual_seed(1)
        block.zero_grad()
        run(x).square().sum().backward()
        gradients.append([parameter.grad for parameter in block.parameters()])
    torch.testing.assert_close(*gradients, atol=0, rtol=0)


@samplers
def test_compiles_to_one_graph(sampler):
    torch.compiler.reset()
    layer = EvolutionalDropout(sampler=sampler)
    assert_right_law(torch.compile(layer, fullgraph=True, backend="aot_eager"), sampler)


@pytest.mark.slow
@samplers
def test_compiles_with_symbolic_sizes_inside_a_checkpoint(sampler):
    torch.compiler.reset()
    layer = EvolutionalDropout(sampler=sampler)

    @torch.compile(fullgraph=True, backend="aot_eager", dynamic=True)
    def checkpointed(x):
        return checkpoint(layer, x, use_reentrant=False)

    for shape in [(3, 5, 12), (4, 7, 14)]:
        x = torch.randn(shape)
        noisy, mask = seeded_pass(checkpointed, x)
        torch.testing.assert_close(noisy, mask * x)
        assert mask.eq(0).any()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*torch.jit.script_method.*")
def test_inductor_draws_from_the_same_law():
    torch.compiler.reset()
    assert_right_law(torch.compile(EvolutionalDropout(), fullgraph=True), "multinomial")

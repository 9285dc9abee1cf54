from types import SimpleNamespace

import pytest
import torch
from torch import nn

from lightning_sdr._seeding import seeded_global_generator
from tests.helpers import ACCELERATORS, cuda_must_not_synchronise


@pytest.mark.parametrize("device", ["cpu", *ACCELERATORS])
def test_a_seed_decides_the_draws_and_leaves_no_trace(device):
    def drawn(seed):
        with seeded_global_generator(seed, torch.device(device)):
            return torch.rand(8, device=device)

    expected = torch.rand(8, device=device)
    torch.manual_seed(0)
    assert drawn(1).equal(drawn(1))
    assert not drawn(1).equal(drawn(2))
    assert torch.rand(8, device=device).equal(expected)


@pytest.mark.parametrize(("rnn_dropout", "rebuilds"), [(False, 0), (True, 1)])
def test_cudnn_is_told_of_a_seed_only_on_request(rnn_dropout, rebuilds, monkeypatch):
    shared, told, make = torch.Generator().manual_seed(5), [], torch.Generator
    backend = SimpleNamespace(
        init=lambda: None,
        default_generators={1: SimpleNamespace(graphsafe_get_state=lambda: shared)},
        set_rng_state=lambda state, device: told.append(shared.set_state(state)),
    )
    monkeypatch.setattr(torch, "get_device_module", lambda device: backend)
    monkeypatch.setattr(torch, "Generator", lambda device: make())
    with seeded_global_generator(7, torch.device("cuda", 1), rnn_dropout=rnn_dropout):
        assert shared.initial_seed() == 7
    assert shared.initial_seed() == 5
    assert len(told) == rebuilds


@pytest.mark.cuda
def test_an_rnn_does_not_wait_for_a_new_dropout_state_in_every_batch():
    rnn, x = nn.LSTM(8, 8, 2, dropout=0.5).cuda(), torch.randn(5, 3, 8, device="cuda")

    def output(seed, **options):
        with seeded_global_generator(seed, x.device, **options):
            return rnn(x)[0]

    first = output(1, rnn_dropout=True)
    with cuda_must_not_synchronise():
        second = output(2)
    assert not second.equal(first)
    assert output(1, rnn_dropout=True).equal(first)

import pytest
import torch
from torch import nn
from torch.nn.utils import prune
from torch.optim.swa_utils import AveragedModel

from lightning_sdr import WeightNoise
from tests.helpers import assert_same, snapshot
from tests.noise.support import backward, draw, network


def noisy_names(model, noise):
    drawn = draw(model, noise)
    return {name for name, mean in model.named_parameters() if not torch.equal(drawn[name], mean)}


def test_include_and_exclude():
    model = network()
    noise = WeightNoise(model, max_ratio=None, include=["*.weight", "2.*"], exclude="2.weight")
    assert noisy_names(model, noise) == set(noise.sigma) == {"0.weight", "2.bias"}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"include": "0.wieght"}, r"include glob '0\.wieght' matches no parameter.*'0\.weight'"),
        ({"exclude": ["head.*"]}, "exclude glob"),
        ({"exclude": "*"}, "leave none"),
    ],
)
def test_an_empty_match_is_an_error(options, message):
    with pytest.raises(ValueError, match=message):
        WeightNoise(network(), **options)


def test_frozen_parameters_count_in_the_split_and_join_when_unfrozen():
    model = network()
    model[0].requires_grad_(False)
    noise = WeightNoise(model, sigma_init=1.0, beta=0, early_layer_factor=0.5)
    assert noisy_names(model, noise) == set(noise.sigma) == {"2.weight", "2.bias"}
    resumed = WeightNoise(model, sigma_init=1.0, beta=0, early_layer_factor=0.5)
    resumed.load_state_dict(noise.state_dict())
    model.requires_grad_(True)
    backward(model, resumed)
    resumed.update()
    levels = [sigma.mean().item() for sigma in resumed.sigma.values()]
    assert levels == pytest.approx([0.35, 0.35, 0.7, 0.7])
    model[2].requires_grad_(False)
    assert noisy_names(model, resumed) == {"0.weight", "0.bias"}
    assert resumed.sigma["2.bias"].eq(0.7).all()


def test_lazy_and_added_parameters_join():
    model = nn.Sequential(nn.LazyLinear(4), nn.Linear(4, 4))
    noise = WeightNoise(model, max_ratio=None)
    backward(model, noise)
    model.append(nn.Linear(4, 2))
    assert noisy_names(model, noise) == set(model.state_dict())


def test_pruning_changes_neither_names_nor_sigma_nor_the_split_nor_the_draws():
    model = nn.Linear(5, 5)
    noise = WeightNoise(model, sigma_init=1.0, beta=0)
    plain = WeightNoise(model, sigma_init=1.0, beta=0)
    expected = draw(model, plain)
    prune.identity(model, "weight")
    assert torch.equal(draw(model, noise)["weight_orig"], expected["weight"])
    resumed = WeightNoise(model, beta=0, max_ratio=None)
    resumed.load_state_dict(noise.state_dict())
    backward(model, resumed)
    resumed.update()
    assert_same(
        resumed.sigma, {"weight": torch.full((5, 5), 0.9 * 0.7), "bias": torch.full((5,), 0.7)}
    )


def test_sigma_survives_a_cast_and_a_replaced_parameter():
    model = network()
    noise = WeightNoise(model, max_ratio=None)
    backward(model, noise)
    noise.update()
    before = snapshot(noise.sigma)
    model.double()
    assert len(noisy_names(model, noise)) == 4
    model.load_state_dict(network().state_dict(), assign=True)
    assert len(noisy_names(model, noise)) == 4
    assert_same(noise.sigma, before)


def test_compiling_changes_no_name():
    model = network()
    compiled = nn.Sequential(torch.compile(model[0], backend="eager"), *model[1:])
    noises = (WeightNoise(each, include="0.*", max_ratio=None) for each in (compiled, model))
    assert_same(*(noise.sigma for noise in noises))


def test_a_tied_weight_is_perturbed_once_and_excluded_by_any_name():
    model = nn.Sequential(nn.Linear(200, 200), nn.Linear(200, 200))
    model[1].weight = model[0].weight
    drawn = draw(model, WeightNoise(model, sigma_init=1.0))["0.weight"]
    assert (drawn - model[0].weight).std().item() == pytest.approx(1, abs=0.02)
    assert set(WeightNoise(model, exclude="1.weight").sigma) == {"0.bias", "1.bias"}


@pytest.mark.parametrize("options", [{}, {"noise_ratio": 0.5}])
def test_the_padding_row_stays_still_even_when_tied_to_a_head(options):
    model = nn.Sequential(nn.Embedding(6, 4, padding_idx=2), nn.Linear(4, 6, bias=False))
    model[1].weight = model[0].weight
    noise = WeightNoise(model, max_ratio=None, **options)
    for _ in range(2):
        moved = (draw(model, noise)["0.weight"] != model[0].weight).any(1)
        assert moved.tolist() == [True, True, False, True, True, True]
        model(torch.arange(6)).sum().backward()
        noise.update()


def test_sparse_gradients_are_summed_before_their_magnitude_is_taken():
    model = nn.Embedding(3, 1, sparse=True)
    noise = WeightNoise(model, beta=1, zeta=1, sigma_init=0.0, max_ratio=None)
    (model(torch.tensor([1, 1, 2])).flatten() @ torch.tensor([5.0, -3, -4])).backward()
    noise.update()
    assert noise.sigma["weight"].flatten().tolist() == [0, 2, 4]


def test_an_averaged_copy_is_left_out():
    model = nn.ModuleDict({"student": nn.Linear(2, 2)})
    model["teacher"] = AveragedModel(model["student"])
    assert noisy_names(model, WeightNoise(model, max_ratio=None)) == {
        "student.weight",
        "student.bias",
    }

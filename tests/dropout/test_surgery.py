import copy
import pickle
from collections import OrderedDict

import pytest
import torch
from torch import nn

from lightning_sdr.dropout import EvolutionalDropout, inject_evolutional_dropout


def is_replaced(module):
    """Standard dropout gives the units of all sizes one scale."""
    x = torch.arange(1.0, 31).repeat(8, 1)
    return len((module.train()(x.clone()) / x).round(decimals=3).unique()) > 2


def named(**modules):
    return nn.Sequential(OrderedDict(modules))


@pytest.fixture
def model():
    return named(
        first=nn.Linear(4, 30),
        early=nn.Dropout(0.4, inplace=True),
        head=named(linear=nn.Linear(30, 30), late=nn.Dropout(0.6)),
    )


def test_layers_keep_their_rates_and_come_back(model):
    before, keys = list(model.modules()), list(model.state_dict())
    handle = inject_evolutional_dropout(model)
    assert {name: layer.p for name, layer in handle.layers.items()} == {
        "early": 0.4,
        "head.late": 0.6,
    }
    assert is_replaced(model.early)
    assert str(handle) == "Evolutional dropout replaced early (p=0.4), head.late (p=0.6)."
    x = torch.randn(8, 30)
    untouched = x.clone()
    assert not model.early(x).equal(x)
    assert x.equal(untouched)
    assert list(model.state_dict()) == keys
    assert not list(model.buffers())
    handle.remove()
    handle.remove()
    assert not is_replaced(model.early)
    assert vars(model.early).keys() == vars(nn.Dropout()).keys()
    assert list(model.modules()) == before


def test_options_reach_the_selected_layers(model):
    handle = inject_evolutional_dropout(
        model, 0.1, include="*l*", exclude=["early"], units="last", sampler="bernoulli"
    )
    late = handle.layers["head.late"]
    assert (late.p, late.units, late.sampler) == (0.1, "last", "bernoulli")
    assert not is_replaced(model.early)
    assert handle.skipped == {"early": "not selected"}
    assert model.head.late.p == 0.1
    handle.remove()
    assert model.head.late.p == 0.6


def test_a_rate_that_is_set_through_the_handle_holds(model):
    inject_evolutional_dropout(model).layers["early"].p = 0.0
    x = torch.randn(8, 30)
    assert model.early(x) is x


def test_shared_layer_is_replaced_under_all_its_names_and_listed_once():
    shared = nn.Dropout()
    block = named(drop=shared)
    model = named(a=shared, b=block, c=block)
    handle = inject_evolutional_dropout(model, include="c.drop")
    assert list(handle.layers) == ["a"]
    assert is_replaced(model.a)
    handle.remove()
    assert not is_replaced(model.a)


@pytest.mark.parametrize(
    ("layer_class", "shape", "mask_dims"),
    [
        (nn.Dropout1d, (4, 10, 3), 2),
        (nn.Dropout2d, (4, 10, 3, 3), 2),
        (nn.Dropout3d, (4, 10, 2, 3, 3), 2),
        (nn.Dropout1d, (10, 8), 1),
        (nn.Dropout3d, (10, 2, 3, 3), 1),
    ],
)
def test_channel_dropout_still_drops_whole_channels(layer_class, shape, mask_dims):
    model = named(drop=layer_class())
    layer = inject_evolutional_dropout(model).layers["drop"]
    masks = model(torch.ones(shape)).flatten(mask_dims)
    assert len(layer.probabilities) == 10
    assert masks.eq(masks[..., :1]).all()
    assert masks.eq(0).any()


def test_subclasses_and_built_in_rates_are_left_and_reported():
    class AlwaysOn(nn.Dropout):
        pass

    model = named(
        plain=nn.Dropout(),
        custom=AlwaysOn(),
        alpha=nn.AlphaDropout(),
        attention=nn.MultiheadAttention(4, 1, dropout=0.1),
        lstm=nn.LSTM(4, 4, num_layers=2, dropout=0.1),
    )
    assert str(inject_evolutional_dropout(model)) == (
        "Evolutional dropout replaced plain (p=0.5). Not replaced (AlwaysOn): custom. "
        "Not replaced (AlphaDropout): alpha. "
        "Not replaced (a built-in rate, not a layer): attention, lstm."
    )
    assert not is_replaced(model.custom)


def test_after_is_the_layer_written_into_the_model():
    model, x = named(a=nn.Linear(4, 30), b=nn.Linear(30, 2)), torch.randn(8, 4)
    keys, clean = list(model.state_dict()), model(x)
    torch.manual_seed(1)
    expected = model.b(EvolutionalDropout(0.4, sampler=None)(model.a(x)))
    handle = inject_evolutional_dropout(model, 0.4, after="*", exclude="b")
    for twin in [model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))]:
        torch.manual_seed(1)
        assert twin(x).equal(expected)
        assert twin.eval()(x).equal(clean)
    assert list(model.state_dict()) == keys
    handle.remove()
    assert model.train()(x).equal(clean)


def test_after_a_module_that_returns_no_tensor_is_named():
    model = named(features=nn.Identity())
    inject_evolutional_dropout(model, 0.5, after="features")
    with pytest.raises(ValueError, match=r"'features', which must return a tensor.*got dict"):
        model({"x": torch.ones(2, 2)})


def test_names_leave_out_the_compiler_s_wrapper(model):
    outer = named(net=torch.compile(model, backend="eager"))
    assert list(inject_evolutional_dropout(outer, include="net.early").layers) == ["net.early"]
    assert list(inject_evolutional_dropout(outer, 0.5, after="net").layers) == ["net"]


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        (nn.ReLU(), r"no dropout layer to replace.*after="),
        (nn.Dropout(0.0), "every rate is 0"),
        (nn.Dropout(0.1), r'about 10 times the variance.*sampler="bernoulli"'),
    ],
)
def test_useless_or_harsh_surgery_warns(layer, message):
    with pytest.warns(UserWarning, match=message) as caught:
        inject_evolutional_dropout(named(layer=layer), sampler="multinomial")
    assert [warning.filename for warning in caught] == [__file__]


def test_warning_raised_as_an_error_leaves_the_model_alone(model):
    with pytest.raises(UserWarning):
        inject_evolutional_dropout(model, 0.1, sampler="multinomial")
    assert not is_replaced(model.early)
    assert model.early.p == 0.4


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"p": -0.1}, "p must be a number in"),
        ({"after": "first"}, "after needs a rate p"),
        ({"after": "frist", "p": 0.5}, "after glob 'frist' matches no module.*'first'"),
        ({"include": "first"}, "include glob 'first' matches no dropout layer"),
        ({"exclude": ["early", "x"]}, "exclude glob 'x' matches no dropout layer"),
        ({"include": 3}, "include must be a glob"),
        ({"units": "all"}, "units must be one of"),
        ({"sampler": "exact"}, "sampler must be one of"),
    ],
)
def test_bad_options_are_named_and_change_nothing(model, options, message):
    with pytest.raises(ValueError, match=message):
        inject_evolutional_dropout(model, **options)
    assert not is_replaced(model.early)

"""A replaced layer takes whatever `nn.Dropout` takes. The control is the layer left alone."""

import copy
import io
import pickle

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad

from lightning_sdr.dropout import EvolutionalDropout, inject_evolutional_dropout
from tests.dropout.laws import seeded_pass

pytestmark = pytest.mark.filterwarnings(
    "ignore:.*torch.jit.*", "ignore:The PyTorch API of (nested|MaskedT)"
)
SHAPES = {
    nn.Dropout: (8, 6),
    nn.Dropout1d: (8, 6, 3),
    nn.Dropout2d: (8, 6, 3, 3),
    nn.Dropout3d: (8, 6, 2, 2, 3),
}
kinds = pytest.mark.parametrize("kind", SHAPES)
samplers = pytest.mark.parametrize("sampler", ["multinomial", "bernoulli"])


def replaced(kind=nn.Dropout, **options):
    model = nn.Sequential(kind(0.4))
    inject_evolutional_dropout(model, **options)
    return model


def seeded(call, *arguments):
    torch.manual_seed(1)
    return call(*arguments)


def reloaded(scripted):
    torch.jit.save(scripted, file := io.BytesIO())
    return torch.jit.load(io.BytesIO(file.getvalue()))


def nested(layout):
    def use(model, x):
        batch = torch.nested.nested_tensor(list(x.split([5, 3])), layout=layout)
        return torch.cat(model(batch).unbind())

    return use


def compiled(function):
    torch.compiler.reset()
    return torch.compile(function, backend="eager", fullgraph=True)


USES = {
    "vmap": lambda m, x: torch.vmap(m, randomness="different")(torch.stack([x, 2 * x])),
    "vmap, same masks": lambda m, x: torch.vmap(m, randomness="same")(torch.stack([x, 2 * x])),
    "vmap over something else": lambda m, x: torch.vmap(lambda a: a * m(x), randomness="different")(
        torch.ones(3)
    ),
    "gradient of each example": lambda m, x: torch.vmap(
        torch.func.grad(lambda row: m(row).square().sum()), randomness="different"
    )(x[:, None]),
    "compiled vmap": lambda m, x: compiled(torch.vmap(lambda y: m(y), randomness="different"))(
        x[None]
    ),
    "script": lambda m, x: reloaded(torch.jit.script(m))(x),
    "trace, other sizes": lambda m, x: reloaded(torch.jit.trace(m, x[:3], check_trace=False))(x),
    "export": lambda m, x: torch.export.export(m, (x,), strict=False).module()(x),
}


@kinds
@pytest.mark.parametrize("use", USES)
def test_with_no_whole_batch_the_module_s_own_dropout_runs(use, kind):
    model, x = replaced(kind), torch.randn(SHAPES[kind])
    before = seeded(model, x)
    control = nn.Sequential(kind(0.4))
    assert seeded(USES[use], model, x).equal(seeded(USES[use], control, x))
    assert seeded(model, x).equal(before)
    assert not before.equal(seeded(control, x))


@pytest.mark.parametrize("use", [nested(torch.jagged), nested(torch.strided), USES["vmap"]])
@pytest.mark.parametrize("how", ["replaced", "added", "written in"])
def test_nested_and_mapped_batches_get_standard_dropout(use, how):
    model = {
        "replaced": replaced,
        "added": lambda: replaced(nn.Identity, p=0.4, after="0"),
        "written in": lambda: EvolutionalDropout(0.4),
    }[how]()
    x = torch.randn(8, 6)
    assert seeded(use, model, x).equal(seeded(use, nn.Dropout(0.4), x))


def test_an_added_layer_under_vmap_still_drops_whole_channels():
    model, x = replaced(nn.Identity, p=0.4, after="0", units="channel"), torch.randn(8, 6, 3, 3)
    assert seeded(USES["vmap"], model, x).equal(seeded(USES["vmap"], nn.Dropout2d(0.4), x))


@pytest.mark.parametrize("options", [{}, {"p": 0.4, "after": "[02]"}])
@pytest.mark.parametrize("use", ["script", "trace, other sizes", "export"])
def test_an_export_for_evaluation_is_the_model_without_dropout(use, options):
    model, x = nn.Sequential(nn.Linear(6, 9), nn.Dropout(), nn.Linear(9, 2)), torch.randn(8, 6)
    inject_evolutional_dropout(model, **options)
    torch.testing.assert_close(USES[use](model.eval(), x), model[2](model[0](x)))


def test_a_symbolic_trace_and_copies_stay_evolutional():
    model, x = replaced(), torch.randn(8, 6)
    expected = seeded(EvolutionalDropout(0.4, sampler="bernoulli"), x)
    twins = [copy.deepcopy(model), pickle.loads(pickle.dumps(model))]
    assert seeded(torch.fx.symbolic_trace(model), x).equal(expected)
    model[0].p = 0.0
    for twin in twins:
        assert seeded(twin, x).equal(expected)
        assert twin.eval()(x) is x


def test_a_subclass_that_only_labels_a_tensor_stays_evolutional():
    class Labelled(torch.Tensor):
        pass

    model, x = replaced(), torch.randn(8, 6)
    assert seeded(model, x.as_subclass(Labelled)).equal(seeded(model, x))


@samplers
@pytest.mark.parametrize("create_graph", [False, True])
def test_batched_gradients_are_each_direction_times_the_mask(sampler, create_graph):
    x, directions = (torch.rand(8, 6) + 1).requires_grad_(), torch.randn(4, 8, 6)
    noisy = replaced(sampler=sampler)(x)

    def gradient(direction, **options):
        return torch.autograd.grad(noisy, x, direction, True, create_graph, **options)[0]

    for batched in [gradient(directions, is_grads_batched=True), torch.vmap(gradient)(directions)]:
        torch.testing.assert_close(batched, directions * noisy / x)


@samplers
def test_forward_mode_gives_the_direction_times_the_evolutional_mask(sampler):
    model, x, direction = replaced(sampler=sampler), torch.randn(8, 6), torch.randn(8, 6)
    noisy, mask = seeded_pass(model, x)
    with forward_ad.dual_level():
        dual = tuple(forward_ad.unpack_dual(seeded(model, forward_ad.make_dual(x, direction))))
    for pair in [dual, seeded(torch.func.jvp, model, (x,), (direction,))]:
        torch.testing.assert_close(pair, (noisy, direction * mask))
    jacobian = seeded(torch.func.jacrev(model), x)
    torch.testing.assert_close(jacobian.view(48, 48), mask.flatten().diag())


@kinds
def test_monte_carlo_dropout_finds_the_layer_by_its_exact_class(kind):
    model, x = replaced(kind).eval(), torch.randn(SHAPES[kind])
    assert model(x).equal(x)
    (found,) = [module for module in model.modules() if type(module) is kind]
    found.train()
    units = None if kind is nn.Dropout else "channel"
    assert seeded(model, x).equal(seeded(EvolutionalDropout(0.4, units=units, sampler=None), x))


@pytest.mark.parametrize("options", [{}, {"p": 0.4, "after": "*"}])
def test_a_scripted_part_is_left_and_reported(options):
    part = torch.jit.script(nn.Sequential(nn.Linear(6, 6), nn.Dropout()))
    model = nn.Sequential(part, nn.Dropout())
    handle = inject_evolutional_dropout(model, **options)
    assert list(handle.layers) == ["1"]
    assert handle.skipped["0.1"] == "TorchScript"
    assert model(torch.randn(8, 6)).eq(0).any()


@pytest.mark.parametrize("first_removed", [0, 1])
def test_two_surgeries_are_undone_in_either_order(first_removed):
    model, x, names = (
        nn.Sequential(nn.Dropout(0.4)),
        torch.randn(8, 6),
        ["multinomial", "bernoulli"],
    )
    handles = [inject_evolutional_dropout(model, sampler=name) for name in names]
    handles.pop(first_removed).remove()
    left = EvolutionalDropout(0.4, sampler=names[1 - first_removed])
    assert seeded(model, x).equal(seeded(left, x))
    handles[0].remove()
    assert vars(model[0]).keys() == vars(nn.Dropout()).keys()


@pytest.mark.parametrize("handle_first", [False, True])
def test_a_model_that_is_pickled_with_its_handle_can_still_be_restored(handle_first):
    model, x = nn.Sequential(nn.Dropout(0.4)), torch.randn(8, 6)
    order = -1 if handle_first else 1
    both = (model, inject_evolutional_dropout(model))
    twin, handle = pickle.loads(pickle.dumps(both[::order]))[::order]
    assert seeded(twin, x).equal(seeded(EvolutionalDropout(0.4, sampler=None), x))
    handle.remove()
    assert seeded(twin, x).equal(seeded(nn.Dropout(0.4), x))


@kinds
def test_a_replaced_layer_compiles_to_one_graph(kind):
    model, x = replaced(kind), torch.rand(SHAPES[kind]) + 1
    x[:, 0] *= 1000
    masks = compiled(lambda x: model(x))(x) / x
    assert masks[:, 0].eq(1).all()  # Standard dropout would drop the largest unit too.
    assert masks.eq(0).any()


def test_another_library_s_forward_outlasts_the_surgery():
    model, x, calls = nn.Sequential(nn.Dropout(0.4)), torch.randn(8, 6), []

    def wrap(name):
        inner = model[0].forward
        model[0].forward = lambda x: calls.append(name) or inner(x)

    wrap("before")
    inject_evolutional_dropout(model).remove()
    handle = inject_evolutional_dropout(model)
    wrap("after")
    handle.remove()
    assert seeded(model, x).equal(seeded(nn.Dropout(0.4), x))
    assert calls == ["after", "before"]

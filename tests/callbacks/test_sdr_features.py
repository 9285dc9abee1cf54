"""Other callbacks and Trainer features, and what SDR refuses or warns of."""

import copy
import warnings

import pytest
import pytorch_lightning
import torch
from lightning.pytorch.callbacks import (
    BackboneFinetuning,
    EarlyStopping,
    ModelPruning,
)
from lightning.pytorch.strategies import DeepSpeedStrategy, FSDPStrategy
from torch.utils.checkpoint import checkpoint

from lightning_sdr import StochasticDeltaRule
from tests.callbacks.sdr_support import Probe, by_hand, fit, loader, loss_of, on, sgd, standstill
from tests.helpers import assert_same, quiet_trainer


def trained(module, **options):
    fit(module, StochasticDeltaRule(), **options)
    return {name.replace("_orig_mod.", ""): value for name, value in module.state_dict().items()}


def test_activation_checkpointing_recomputes_at_the_same_draw():
    class Checkpointed(Probe):
        def training_step(self, batch, batch_idx):
            return checkpoint(loss_of, self.net, batch_idx, use_reentrant=False)

    assert_same(trained(Checkpointed()), trained(Probe()))


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:.*torch.jit.*:FutureWarning")
@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_a_compiled_network_sees_every_draw_and_compiles_once(backend):
    module = Probe()
    module.net = torch.compile(module.net, backend=backend, fullgraph=True)
    torch.compiler.reset()
    with torch._dynamo.config.patch(error_on_recompile=True):
        torch.testing.assert_close(trained(module), trained(Probe()))


def test_a_network_made_in_configure_model():
    class Late(Probe):
        def configure_model(self):
            self.net = Probe().net

    module = Late()
    del module.net
    assert_same(trained(module), trained(Probe()))


def test_the_other_spelling_of_lightning():
    class Legacy(pytorch_lightning.LightningModule):
        training_step = Probe.training_step
        configure_optimizers = Probe.configure_optimizers

    module = Legacy()
    module.net, module.optimizer, module.draws = Probe().net, sgd, []
    trainer = quiet_trainer(StochasticDeltaRule(), trainer_class=pytorch_lightning.Trainer)
    trainer.fit(module, loader())
    assert_same(module.state_dict(), trained(Probe()))


def test_a_backbone_gets_noise_from_the_epoch_it_is_unfrozen():
    module = Probe(standstill)
    module.__dict__["backbone"] = module.net[0]
    fit(module, BackboneFinetuning(1, backbone_initial_lr=0.0), StochasticDeltaRule(max_ratio=None))
    assert module.drew_noise() == [False] * 6 + [True] * 6
    module.assert_unmoved()


@pytest.mark.parametrize("permanent", [False, True])
def test_pruning_ranks_and_leaves_the_means(permanent):
    weights = []
    for callbacks in ([], [StochasticDeltaRule(sigma_init=0.5)]):
        module = Probe(standstill)
        pruning = ModelPruning(
            "l1_unstructured",
            amount=0.3,
            use_lottery_ticket_hypothesis=False,
            make_pruning_permanent=permanent,
        )
        fit(module, pruning, *callbacks, max_epochs=3)
        weights.append(module.net[0].weight)
    assert torch.equal(*weights)
    assert weights[1].eq(0).any()


def test_early_stopping():
    module, callback = Probe(), StochasticDeltaRule(sigma_init=0.1)
    stopper = EarlyStopping("val", min_delta=100, patience=1)
    fit(module, stopper, callback, validate=True, max_epochs=9)
    assert len(module.draws) == 12
    assert_same(module.state_dict(), by_hand(module, lambda steps, done: done % 3 == 0)[0])


def test_two_callbacks_keep_apart():
    module = Probe(standstill)
    body = StochasticDeltaRule(include="net.0.*", name="body", sigma_init=0.1)
    head = StochasticDeltaRule(include="net.2.*", name="head", sigma_init=0.1, max_ratio=None)
    trainer = fit(module, body, head)
    module.assert_unmoved()
    noise = {name: drawn - module.first[name] for name, drawn in module.draws[0].items()}
    assert all(values.ne(0).all() for values in noise.values())
    assert not torch.allclose(noise["net.0.bias"][:1], noise["net.2.bias"], atol=1e-4)
    assert {"sdr/body/zeta", "sdr/head/zeta"} <= set(trainer.callback_metrics)
    trainer.save_checkpoint("two.ckpt")
    saved = torch.load("two.ckpt", weights_only=True)["callbacks"]
    assert_same(saved["StochasticDeltaRule[head]"]["sigma"], head.sigma)


def test_overlapping_callbacks_are_an_error():
    with pytest.raises(ValueError, match=r"both select 'net\.2\.weight'"):
        fit(Probe(), StochasticDeltaRule(), StochasticDeltaRule(include="net.2.*", name="head"))


def test_a_second_order_optimiser_is_refused():
    adahessian = pytest.importorskip("timm.optim").Adahessian
    with pytest.raises(ValueError, match=r"Adahessian.*first-order"):
        fit(Probe(adahessian), StochasticDeltaRule())


def test_lbfgs_is_refused():
    with pytest.raises(ValueError, match=r"LBFGS.*many times.*SGD"):
        fit(Probe(torch.optim.LBFGS), StochasticDeltaRule())


@pytest.mark.parametrize("strategy", [FSDPStrategy, DeepSpeedStrategy])
def test_strategies_that_cannot_work_are_refused(strategy):
    trainer = quiet_trainer()
    # Neither can be constructed on a CPU.
    trainer._accelerator_connector.strategy = object.__new__(strategy)
    with pytest.raises(ValueError, match=f"{strategy.__name__}.*'ddp'.*FSDP2"):
        StochasticDeltaRule().setup(trainer, Probe(), "fit")


def messages(module, *callbacks, **options):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        fit(module, *callbacks, **options)
    return [str(warning.message) for warning in caught if "weight noise" in str(warning.message)]


def test_a_teacher_that_is_updated_before_backward_gets_no_noise():
    means, seen, module, plain = [], [], Probe(), Probe()
    start = on("on_train_batch_start", lambda _, m: means.append(m.net[0].weight.detach().clone()))
    teach = on("on_before_zero_grad", lambda _, m: seen.append(m.net[0].weight.detach().clone()))
    fit(module, start, teach, StochasticDeltaRule(seed=0))
    fit(plain, StochasticDeltaRule(seed=0))
    assert torch.equal(torch.stack(seen), torch.stack(means))
    assert_same(module.state_dict(), plain.state_dict())


def test_a_parameter_without_gradient_is_named():
    module = Probe()
    module.teacher = copy.deepcopy(module.net[2])
    (message,) = messages(module, StochasticDeltaRule())
    assert "'teacher.bias', 'teacher.weight', which got no gradient" in message


@pytest.mark.parametrize(
    ("settings", "epochs", "expected"),
    [
        ({"zeta": 0.1, "beta": 0, "sigma_init": 0.1}, 8, ["drained"]),
        ({"zeta": 0.1, "beta": 0, "max_ratio": None}, 2, []),
        ({"zeta": 0.1, "beta": 0, "noise_ratio": 0.2}, 8, []),
        ({"zeta": 1.0, "sigma_init": 5.0}, 3, ["swamps"]),
        ({"noise_ratio": 3.0}, 3, ["swamps"]),
    ],
)
def test_noise_that_does_nothing_or_too_much_warns_once(settings, epochs, expected):
    said = messages(Probe(standstill), StochasticDeltaRule(**settings), max_epochs=epochs)
    assert len(said) == len(expected)
    assert all(
        word in text and "noise_ratio" in text for word, text in zip(expected, said, strict=True)
    )


def test_late_lasting_noise_does_not_depend_on_earlier_saves():
    plain, saved = Probe(), Probe()
    save = on("on_train_epoch_end", lambda trainer, _: trainer.save_checkpoint("early.ckpt"))
    for module, callbacks in ((plain, []), (saved, [save])):
        fit(module, StochasticDeltaRule(noise_ratio=0.3, start_step=8, seed=0), *callbacks)
    torch.testing.assert_close(plain.state_dict(), saved.state_dict(), rtol=0, atol=0)

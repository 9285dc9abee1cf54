"""Weight noise under Hugging Face's Trainer."""

from pathlib import Path

import pytest
import safetensors.torch
import torch

pytest.importorskip("transformers")

from peft import LoraConfig, get_peft_model
from torch.utils.data import IterableDataset
from transformers import BertForSequenceClassification, TrainerCallback
from transformers.training_args import OptimizerNames

import lightning_sdr
from lightning_sdr import AbsoluteNoise, AnalogNoise, DeltaRule, RelativeNoise, Rounding
from lightning_sdr.integrations.transformers import WeightNoiseCallback
from tests.helpers import assert_same, needs, run_two_processes, snapshot
from tests.integrations.support import ROWS, WEIGHT, Watching, bert, make_trainer
from tests.noise.support import by_torchao
from tests.rules import RULES, UNSTEADY

_QUICK = ("delta", "rounding")
some_rules = pytest.mark.parametrize(
    "rule",
    [
        pytest.param(rule, id=name, marks=() if name in _QUICK else pytest.mark.slow)
        for name, rule in RULES.items()
    ],
)


@some_rules
def test_only_training_passes_see_a_draw(rule):
    watching = {"eval_strategy": "steps", "eval_steps": 2, "save_strategy": "epoch"}
    callback = WeightNoiseCallback(rule, evaluate_rounded=False, include="*.dense.weight")
    trainer = make_trainer(callback, learning_rate=0, gradient_accumulation_steps=2, **watching)
    exact = snapshot(trainer.model.named_parameters())
    trainer.train()
    trainer.save_model("final")
    assert len(trainer.draws) == 12
    assert not any(torch.equal(draw[WEIGHT], exact[WEIGHT]) for draw in trainer.draws)
    saved = map(BertForSequenceClassification.from_pretrained, ("final", "out/checkpoint-3"))
    for weights in [*trainer.evaluated, *(m.named_parameters() for m in (trainer.model, *saved))]:
        assert_same(weights, exact)


@pytest.mark.parametrize(("cadence", "due"), [({}, (2, 3)), ({"every_n_steps": 1}, (1, 2, 3))])
def test_the_papers_rule_equals_a_hand_written_loop(cadence, due):
    callback = WeightNoiseCallback(
        DeltaRule(max_ratio=None, sigma_init=0.1, early_layer_factor=1), **cadence
    )
    trainer = make_trainer(callback, gradient_accumulation_steps=2, max_grad_norm=0.05)
    trainer.train()
    means, drawn = bert(), bert()
    sigma = torch.full_like(means.get_parameter(WEIGHT), 0.1)
    epsilons = []
    for step in range(6):
        drawn.zero_grad()
        for at in (2 * step, 2 * step + 1):
            drawn.load_state_dict(trainer.draws[at])
            epsilons.append((trainer.draws[at][WEIGHT] - means.get_parameter(WEIGHT)) / sigma)
            drawn(**trainer.inputs[at]).loss.backward(trainer.loss_weights[at])
        if step % 3 + 1 in due:
            zeta = 0.7 / (1 + 0.1 * (step // 3))
            sigma = zeta * (sigma + 0.05 * drawn.get_parameter(WEIGHT).grad.abs())
        torch.nn.utils.clip_grad_norm_(drawn.parameters(), 0.05)
        for mean, weight in zip(means.parameters(), drawn.parameters(), strict=True):
            mean.data.sub_(0.1 * weight.grad)
    torch.testing.assert_close(trainer.model.state_dict(), means.state_dict())
    torch.testing.assert_close(callback.sigma[WEIGHT], sigma)
    correlations = torch.stack(epsilons).detach().flatten(1).corrcoef() - torch.eye(12)
    assert correlations.abs().max() < 0.4
    assert torch.stack(epsilons).std().item() == pytest.approx(1, abs=0.1)


@some_rules
def test_a_resume_within_an_epoch_is_exact(rule):
    options = {"save_strategy": "steps", "save_steps": 2, "gradient_accumulation_steps": 2}
    callbacks = [WeightNoiseCallback(rule, seed=seed) for seed in (1, 2)]
    unbroken, resumed = make_trainer(callbacks[0], **options), make_trainer(**options)
    unbroken.train()
    resumed.add_callback(callbacks[1])
    resumed.train(resume_from_checkpoint="out/checkpoint-2")
    assert len(resumed.draws) == 8
    assert_same(resumed.model.state_dict(), unbroken.model.state_dict())
    assert_same(callbacks[1].sigma, callbacks[0].sigma)


@pytest.mark.filterwarnings("ignore:You are using `torch.load`")
def test_the_released_file_loads_and_a_missing_one_is_named():
    options = {"save_strategy": "steps", "save_steps": 12}
    make_trainer(**options).train()
    callback = WeightNoiseCallback(DeltaRule(max_ratio=None))
    with pytest.warns(UserWarning, match=r"weight_noise\.pt holds no state"):
        make_trainer(callback, **options).train(resume_from_checkpoint=True)
    fixture = Path(__file__).with_name("weight_noise-v1.pt")
    Path("out/checkpoint-12/weight_noise.pt").write_bytes(fixture.read_bytes())
    make_trainer(callback, **options).train(resume_from_checkpoint=True)
    assert_same(callback.sigma, torch.load(fixture, weights_only=True)["sigma"])


def test_evaluation_runs_at_torchaos_weights_until_the_callback_is_removed():
    callback = WeightNoiseCallback(Rounding((3, 2)), include="bert.encoder.*")
    trainer = make_trainer(callback, eval_strategy="epoch")
    trainer.evaluate()
    trainer.train()
    trainer.remove_callback(callback)
    with callback.exact():
        exact = trainer.model.get_parameter(WEIGHT).detach().clone()
        trainer.evaluate()
    assert not torch.equal(trainer.model.get_parameter(WEIGHT), exact)
    first, *_, last, removed = (weights[WEIGHT] for weights in trainer.evaluated)
    assert torch.equal(first, by_torchao(bert().get_parameter(WEIGHT).detach(), 2))
    assert torch.equal(last, by_torchao(exact, 2))
    assert torch.equal(removed, exact)
    assert [draw[WEIGHT][0].unique().numel() > 4 for draw in trainer.draws[:2]] == [True, False]
    assert torch.equal(callback.to_torchao().get_parameter(WEIGHT).dequantize(), last)


def normed_bert():
    model = bert()
    model.dropout = torch.nn.BatchNorm1d(8)
    return model


def saved_in(folder):
    return safetensors.torch.load_file(Path(folder, "model.safetensors"))


@pytest.mark.parametrize("rule", [Rounding(2), UNSTEADY, RelativeNoise(0.5)])
@pytest.mark.parametrize(("best", "only_model"), [(False, False), (True, False), (True, True)])
def test_the_model_and_what_is_saved_score_what_evaluation_showed(rule, best, only_model):
    options = {"eval_strategy": "epoch", "save_strategy": "epoch", "load_best_model_at_end": best}
    options["save_only_model"] = only_model
    trainer = make_trainer(
        WeightNoiseCallback(rule), model=normed_bert(), num_train_epochs=3, **options
    )
    trainer.train()
    shown = {
        row["step"]: row["eval_loss"] for row in trainer.state.log_history if "eval_loss" in row
    }
    last = min(shown.values()) if best else shown[18]
    trainer.save_model("end")
    assert trainer.evaluate()["eval_loss"] == last
    assert make_trainer(model=trainer.model).evaluate()["eval_loss"] == last
    for folder, loss in {
        "end": last,
        **{f"out/checkpoint-{n}": it for n, it in shown.items()},
    }.items():
        (loaded := normed_bert()).load_state_dict(saved_in(folder))
        assert make_trainer(model=loaded).evaluate()["eval_loss"] == loss


def test_batch_norm_is_measured_at_the_rounded_weights():
    trainer = make_trainer(WeightNoiseCallback(Rounding(2)), model=normed_bert(), max_steps=2)
    trainer.train()
    inputs = trainer.inputs[-1]["input_ids"]
    features = trainer.model.eval().bert(inputs).pooler_output
    torch.testing.assert_close(trainer.model.dropout.running_mean, features.mean(0))


def test_a_second_train_goes_on_from_the_exact_weights():
    ends = []
    for rounded in (True, False):
        callback = WeightNoiseCallback(Rounding(2), evaluate_rounded=rounded)
        trainer = make_trainer(callback, max_steps=2)
        trainer.train()
        trainer.train()
        with callback.exact():
            ends.append(snapshot(trainer.model.named_parameters()))
    assert_same(*ends)


def test_an_interrupt_leaves_no_noise():
    class Interrupted(Watching):
        def compute_loss(self, *args, **kwargs):
            super().compute_loss(*args, **kwargs)
            raise KeyboardInterrupt

    trainer = make_trainer(WeightNoiseCallback(AbsoluteNoise(0.1)), kind=Interrupted)
    with pytest.raises(KeyboardInterrupt):
        trainer.train()
    assert not torch.equal(trainer.draws[0][WEIGHT], bert().get_parameter(WEIGHT))
    assert_same(trainer.model.named_parameters(), bert().named_parameters())


@pytest.mark.filterwarnings("ignore:.gradient_checkpointing_enable. is deprecated")
def test_lora_trains_on_a_noisy_base_that_stays_as_it_was():
    model = get_peft_model(bert(), LoraConfig(r=2, target_modules=["query"], task_type="SEQ_CLS"))
    before = snapshot(model.named_parameters())
    callback = WeightNoiseCallback(RelativeNoise(0.2), include="*.base_layer.*", frozen=True)
    model.gradient_checkpointing_enable({"use_reentrant": False})
    trainer = make_trainer(callback, model=model)
    trainer.train()
    (base,) = callback.sigma
    for draw in trainer.draws:
        ratio = (draw[base] - before[base]).norm() / before[base].norm()
        assert ratio.item() == pytest.approx(0.2, rel=0.35)
    moved = {name for name, p in model.named_parameters() if not torch.equal(p, before[name])}
    assert moved == {name for name, p in model.named_parameters() if p.requires_grad}


def test_a_schedule_free_optimiser_with_evaluations():
    trainers = [
        make_trainer(*callbacks, optim="schedule_free_sgd", eval_strategy="steps", eval_steps=3)
        for callbacks in ([], [WeightNoiseCallback(AbsoluteNoise(1e-7))])
    ]
    for trainer in trainers:
        trainer.train()
    torch.testing.assert_close(*(trainer.model.state_dict() for trainer in trainers))


def test_clipping_start_step_and_the_logs():
    callback = WeightNoiseCallback(AnalogNoise(0.1, clip=1.5), start_step=11, name="chip")
    trainer = make_trainer(callback, learning_rate=0, logging_steps=1)
    trainer.train()
    exact = bert().get_parameter(WEIGHT).detach()
    assert [torch.equal(draw[WEIGHT], exact) for draw in trainer.draws] == [True] * 11 + [False]
    bound = 1.5 * exact.std(1, keepdim=True)
    torch.testing.assert_close(trainer.model.get_parameter(WEIGHT), exact.clamp(-bound, bound))
    logged = [
        row["step"] for row in trainer.state.log_history if "weight_noise/chip/sigma_mean" in row
    ]
    assert logged == [12]


def test_batch_norm_gets_noise_free_batches_at_the_end():
    model = bert()
    model.dropout = torch.nn.BatchNorm1d(8)
    trainer = make_trainer(WeightNoiseCallback(RelativeNoise(0.3)), model=model, learning_rate=0)
    trainer.train()
    quiet = [torch.equal(draw[WEIGHT], model.get_parameter(WEIGHT)) for draw in trainer.draws]
    assert quiet == [False] * 9 + [True] * 3


@needs("transformers", "5")  # Earlier ones drop that window.
def test_batch_norm_settles_when_an_epochs_last_window_is_short():
    model = bert()
    model.dropout = torch.nn.BatchNorm1d(8)
    callback = WeightNoiseCallback(RelativeNoise(0.3), settle_batches=3)
    options = {"gradient_accumulation_steps": 4, "num_train_epochs": 3, "learning_rate": 0}
    (trainer := make_trainer(callback, model=model, **options)).train()
    quiet = [torch.equal(draw[WEIGHT], model.get_parameter(WEIGHT)) for draw in trainer.draws]
    assert quiet == [False] * 15 + [True] * 3


@pytest.mark.parametrize("call", ["evaluate", "predict"])
def test_all_of_an_evaluation_runs_at_the_rounded_weights(call):
    def look(*_):
        seen.append(trainer.model.get_parameter(WEIGHT).detach().clone())
        return {}

    class WithEvaluators(Watching):
        def evaluation_loop(self, *args, **kwargs):
            return (super().evaluation_loop(*args, **kwargs), look())[0]

        def evaluate(self, *args, **kwargs):
            return (super().evaluate(*args, **kwargs), look())[0]

    seen, trainer = [], make_trainer(WeightNoiseCallback(Rounding(2)), kind=WithEvaluators)
    trainer.compute_metrics = look
    getattr(trainer, call)(ROWS[:4])
    expected = by_torchao(bert().get_parameter(WEIGHT).detach(), 2)
    assert [torch.equal(weight, expected) for weight in seen] == [True] * (2 + (call == "evaluate"))
    assert_same(trainer.model.named_parameters(), bert().named_parameters())


def test_an_average_that_is_swapped_in_is_rounded_and_can_be_swapped_back():
    class SwapsBack(TrainerCallback):
        def on_evaluate(self, *_, model, **__):
            model.get_parameter(WEIGHT).data.copy_(own)

    class Averaging(Watching):
        def evaluate(self):
            saved = (weight := self.model.get_parameter(WEIGHT)).detach().clone()
            weight.data.copy_(average)
            super().evaluate()
            weight.data.copy_(saved)

    own, average = bert().get_parameter(WEIGHT).detach(), torch.randn(16, 8)
    by_events = make_trainer(WeightNoiseCallback(Rounding(2)), SwapsBack())
    by_events.model.get_parameter(WEIGHT).data.copy_(average)
    for trainer in (by_events, make_trainer(WeightNoiseCallback(Rounding(2)), kind=Averaging)):
        trainer.evaluate()
        assert torch.equal(trainer.evaluated[0][WEIGHT], by_torchao(average, 2))
        assert torch.equal(trainer.model.get_parameter(WEIGHT), own)


def test_a_callback_that_is_added_late_says_why_it_cannot_round_and_then_does():
    trainer = make_trainer()
    trainer.add_callback(WeightNoiseCallback(Rounding(2)))
    with pytest.raises(ValueError, match=r"exact weights.*callbacks="):
        trainer.evaluate()
    assert (
        trainer.evaluate()["eval_loss"]
        == make_trainer(WeightNoiseCallback(Rounding(2))).evaluate()["eval_loss"]
    )


def test_a_callback_that_is_added_during_training_is_refused():
    class Adds(TrainerCallback):
        def on_step_end(self, *_, **__):
            trainer.add_callback(WeightNoiseCallback(Rounding(2)))

    trainer = make_trainer(Adds())
    with pytest.raises(ValueError, match=r"during training.*start_step"):
        trainer.train()


@pytest.mark.parametrize("call", ["train", "evaluate"])
def test_overlapping_callbacks_are_refused(call):
    narrow = WeightNoiseCallback(Rounding(2), include="*intermediate*", name="narrow")
    with pytest.raises(ValueError, match="both select"):
        getattr(make_trainer(WeightNoiseCallback(Rounding(4)), narrow), call)()


def test_a_write_inside_the_step_is_kept_and_exact_shows_the_means():
    class Writing(Watching):
        def compute_loss(self, *args, **kwargs):
            with callback.exact():
                means.append(self.model.get_parameter(WEIGHT)[0, 0].item())
            self.model.get_parameter(WEIGHT).data[0, 0] += 1
            return super().compute_loss(*args, **kwargs)

    callback, means = WeightNoiseCallback(AbsoluteNoise(0.1)), []
    make_trainer(callback, kind=Writing, learning_rate=0, max_steps=3).train()
    assert means == pytest.approx([means[0] + n for n in range(3)], abs=1e-5)


class Stream(IterableDataset):
    def __iter__(self):
        return iter(ROWS)


@pytest.mark.parametrize(
    ("rules", "options", "message"),
    [
        ([DeltaRule()], {"rows": Stream(), "max_steps": 3}, "every_n_steps"),
        ([DeltaRule(), Rounding(4)], {}, "give one a name"),
    ],
)
def test_refusals(rules, options, message):
    callbacks = [WeightNoiseCallback(rule, updates_per_epoch=2) for rule in rules]
    with pytest.raises(ValueError, match=message):
        make_trainer(*callbacks, **options).train()


@pytest.mark.parametrize(
    ("owner", "name", "value", "message"),
    [
        (None, "is_deepspeed_enabled", True, "DeepSpeed"),
        (None, "is_fsdp_enabled", True, "FSDP"),
        ("model", "tp_size", 2, "tensor parallelism"),
        ("args", "optim", OptimizerNames.ADALOMO, "lomo"),
        ("args", "optim", OptimizerNames.GALORE_ADAMW_LAYERWISE, "layerwise"),
    ],
)
def test_a_setup_that_cannot_work_is_refused_before_any_draw(
    owner, name, value, message, monkeypatch
):
    class Pretend(TrainerCallback):
        """These setups need GPUs or other packages, so only their marks are set."""

        def on_train_begin(self, *_, **__):
            target = getattr(trainer, owner) if owner else trainer
            if isinstance(getattr(type(target), name, None), property):
                target = type(target)
            monkeypatch.setattr(target, name, value, raising=not owner)

    trainer = make_trainer(Pretend(), WeightNoiseCallback(Rounding(4)))
    with pytest.raises(ValueError, match=f"cannot train with .*{message}"):
        trainer.train()
    assert not trainer.draws


@pytest.mark.parametrize("name", ["StochasticDeltaRule", "EvolutionalDropoutCallback"])
def test_a_lightning_callback_says_which_to_use(name):
    advice = r"integrations\.transformers\.WeightNoiseCallback"
    with pytest.raises(TypeError, match=advice):
        make_trainer(getattr(lightning_sdr, name)())
    trainer = make_trainer()
    trainer.add_callback(getattr(lightning_sdr, name)())
    with pytest.raises(TypeError, match=advice):
        trainer.train()


@pytest.mark.slow
def test_two_processes_draw_apart_stay_together_and_resume():
    ranks = run_two_processes("tests.integrations.two_processes")
    for name, rule in RULES.items():
        first, *others = (end for rank in ranks for end in rank[name]["ends"])
        for other in others:
            assert_same(other, first)
        assert torch.equal(*(rank[name]["draw"] for rank in ranks)) == rule.uses("deploy")

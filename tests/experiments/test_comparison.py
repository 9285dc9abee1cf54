"""Whole comparisons on a user's own regression module."""

import json
from pathlib import Path

import pytest
import torch
from scipy import stats
from torch.utils.data import DataLoader

from lightning_sdr.experiments.run import scoring
from tests.experiments import own_code
from tests.experiments.own_code import Points, Regressor

STOPPER = {"class_path": "EarlyStopping", "init_args": {"monitor": "val_loss"}}


def measure(done, split, condition="final"):
    wanted = (split, condition)
    return next(m for m in done.results["measures"] if (m["split"], m["condition"]) == wanted)[
        "arms"
    ]


def stored_model(done, **options):
    folder = done.directory / "runs" / done.results["arms"][0]["runs"][0]
    model = Regressor(**options).eval()
    model.load_state_dict(torch.load(folder / "weights.pt", weights_only=True)["last"])
    return model, json.loads((folder / "run.json").read_text())["history"]


def round_by_hand(layer, bits, group_size):
    """The signed grid: each group's weight of largest magnitude lands on the lowest level."""
    groups, lowest = layer.weight.data.view(-1, group_size), -(2 ** (bits - 1))
    scales = (groups.gather(1, groups.abs().argmax(1, keepdim=True)) / lowest).half().float()
    groups.copy_((groups / scales).round().clamp(lowest, -lowest - 1) * scales)


def error_on_test_data(model):
    points = Points(2, 32)
    return (model(points.inputs) - points.targets).square().mean().item()


@pytest.mark.slow
def test_default_arms_share_weights_and_batches_and_only_one_loses_its_dropout(regress, events):
    done = regress(arms=None, seeds=2)
    assert list(done.verdicts) == ["no-dropout", "evolutional-dropout", "sdr", "sdr-sustained"]
    fits = events("fit")
    assert [module.dropout.p for module, _ in fits] == [0.5, 0, 0.5, 0.5, 0.5] * 2
    seen = [torch.cat([x for owner, x in events("batch") if owner is module]) for module, _ in fits]
    for index in (1, 2, 3, 4):
        assert torch.equal(fits[index][1], fits[0][1])
        assert torch.equal(seen[index], seen[0])
    assert not torch.equal(fits[5][1], fits[0][1])
    assert not torch.equal(seen[5], seen[0])
    assert not torch.allclose(seen[0][:48], seen[0][48:96], atol=0.1)
    assert len({arm["mean"] for arm in measure(done, "test").values()}) == 5
    # The intervals of the four arms must hold together.
    control, *others = measure(done, "test").values()
    for arm in others:
        paired = stats.ttest_rel(arm["values"], control["values"])
        assert arm["interval"] == pytest.approx(paired.confidence_interval(1 - 0.05 / 4), rel=0.02)
    assert measure(done, "test")["as is"]["values"][0] == pytest.approx(
        error_on_test_data(stored_model(done)[0]), rel=1e-4
    )


@pytest.mark.slow
def test_a_planted_gain_and_loss_get_their_verdicts_against_either_baseline(regress, events):
    options = {"arms": {"slow": {"model.lr": 1e-5}, "fast": []}, "seeds": 3}
    first = regress(**options)
    assert first.verdicts == {"fast": "better"}
    assert first.advice.startswith("Use fast. It lowers the test mse from")
    assert measure(first, "training")["fast"]["verdict"] == "lower"
    slow, fast = first.results["arms"]
    assert fast["steps_to_target"] == {"values": [3, 3, 3], "median": 3}
    assert slow["changes"] == {"model.lr": 1e-5}
    own_code.EVENTS.clear()
    second = regress(**options, baseline="fast", resume=first.directory)
    assert second.verdicts == {"slow": "worse"}
    assert second.results["arms"][0]["steps_to_target"]["median"] is None
    assert own_code.EVENTS == []


@pytest.mark.slow
def test_arms_that_equal_the_control_are_named_and_not_run(regress, events):
    done = regress(arms=["dropout", "sdr", "sdr+dropout"])
    assert done.verdicts == {
        "dropout": "identical to as is",
        "no-dropout": "no verdict: one seed",
        "sdr": "no verdict: one seed",
        "sdr+dropout": "identical to sdr",
    }
    assert len(events("fit")) == 3


@pytest.mark.slow
def test_tuning_picks_on_validation_and_only_then_reads_test_data_for_the_choice(regress, events):
    done = regress(grid={"model.lr": [1e6, 1e-5, 0.05]}, seeds=2)
    (arm,) = done.results["arms"]
    assert arm["chosen"] == {"model.lr": 0.05}
    assert arm["tuning"][0]["score"] is None
    assert [module.lr for module, _ in events("fit")] == [1e6, 1e-5, 0.05, 0.05]
    order = [event[0] for event in own_code.EVENTS if event[0] in ("fit", "test")]
    assert order == ["fit", "fit", "fit", "test", "fit", "test"]


def test_validation_only_never_asks_for_test_data_and_its_runs_are_reused(regress, events):
    done = regress({"model.batch_norm": True}, validation_only=True, bits=[4], early_stopping=True)
    assert {m["split"] for m in done.results["measures"]} == {"validation", "training"}
    assert events("test") == []
    regress({"model.batch_norm": True}, resume=done.directory)
    assert (len(events("fit")), len(events("test"))) == (1, 1)


@pytest.mark.slow
def test_a_diverged_arm_is_shown_as_such(regress):
    done = regress(arms={"none": [], "wild": {"model.lr": 1e6}}, seeds=2, bits=[4], titrate=[2])
    assert done.verdicts == {"wild": "diverged in 2 of 2 seeds"}
    assert measure(done, "test", "bits")["wild"]["values"] == [None, None]
    json.loads((done.directory / "results.json").read_text(), parse_constant=pytest.fail)


@pytest.mark.slow
def test_titration_finds_the_fewest_epochs_that_reach_the_baseline(regress, events):
    done = regress(arms={"slow": {"model.lr": 1e-4}, "fast": []}, titrate=[2, 1])
    assert [arm["titration"]["fewest"] for arm in done.results["arms"]] == [3, 1]
    assert len(events("test")) == 2


def test_early_stopping_scores_the_weights_that_validated_best(regress):
    # Inputs this noisy teach a wrong, shrunken slope, and the score wanders.
    changes = {"data.jitter": 1.5, "trainer.max_epochs": 6}
    first = regress(changes, mode="max")  # Stores the run without the weights that will be wanted.
    done = regress(changes, early_stopping=True, resume=first.directory)
    curve = [value for *_, value in stored_model(done)[1]["curves"]["val/mse"]]
    epochs = curve.index(min(curve)) + 1
    assert epochs < 6
    stopped = regress(changes, {"trainer.max_epochs": epochs})
    assert measure(done, "test", "early_stopping") == measure(stopped, "test")


def test_robustness_is_scored_after_refreshing_batch_norm(regress):
    done = regress({"model.batch_norm": True, "data.jitter": 0}, bits=[3], weight_noise=[0.5])
    model, _ = stored_model(done, batch_norm=True)
    trained = error_on_test_data(model)
    inputs = Points(0, 48).inputs
    model.norm.running_mean, model.norm.running_var = inputs.mean(0), inputs.var(0)
    refreshed = error_on_test_data(model)
    for layer in (model.network[0], model.network[3]):
        round_by_hand(layer, 3, layer.in_features)
    scores = {c: measure(done, "test", c)["none"]["mean"] for c in ("refreshed", "bits")}
    # The variance within three shuffled batches is only near the whole set's.
    assert scores == pytest.approx(
        {"refreshed": refreshed, "bits": error_on_test_data(model)}, rel=0.1
    )
    assert measure(done, "test")["none"]["mean"] == pytest.approx(trained, rel=1e-4)
    assert scores["refreshed"] != pytest.approx(trained, rel=1e-3)
    assert measure(done, "test", "weight_noise")["none"]["mean"] > scores["refreshed"]
    assert measure(done, "validation", "bits")["none"]["mean"] != scores["bits"]


def test_a_rounded_score_has_the_batch_norm_statistics_of_the_rounded_weights(with_objects):
    inputs = (train := Points(0, 48)).inputs
    loaders = DataLoader(train, 48), DataLoader(Points(1, 32), 32), DataLoader(Points(2, 32), 32)
    done = with_objects(model=own_code.NormInside, data=lambda: loaders, bits=[2, 3])
    (path,) = done.directory.glob("runs/*/weights.pt")
    scores = [
        m for m in done.results["measures"] if (m["split"], m["condition"]) == ("test", "bits")
    ]
    assert len(scores) == 2
    for score in scores:
        model = own_code.NormInside().eval()
        model.load_state_dict(torch.load(path, weights_only=True)["last"])
        first, norm, _, last = model.network
        for layer in (first, last):
            round_by_hand(layer, score["level"], layer.in_features)
        norm.running_var, norm.running_mean = torch.var_mean(first(inputs).detach(), 0)
        assert score["arms"]["as is"]["mean"] == pytest.approx(error_on_test_data(model), rel=1e-3)


@pytest.mark.parametrize("grid", ["signed", pytest.param("torchao", marks=pytest.mark.slow)])
def test_bits_are_scored_on_the_grid_that_is_trained_for(regress, grid):
    flag = {"weight_noise.rule.grid": grid} if grid == "torchao" else {}
    done = regress(flag, arms=["none", "rounding"], bits=[3], group_size=8)
    assert "does not fit network.0.weight" in done.advice.replace("'", "")
    model, _ = stored_model(done)
    if grid == "signed":
        round_by_hand(model.network[3], 3, 8)
    else:
        ao = pytest.importorskip("torchao.quantization")
        ao.quantize_(model.network[3], ao.IntxWeightOnlyConfig(torch.int3, ao.PerGroup(8)))
    (rounded, _) = (m for m in done.results["measures"] if m["condition"] == "bits")
    assert rounded["arms"]["none"]["mean"] == pytest.approx(error_on_test_data(model), rel=1e-4)
    assert (rounded["grid"], rounded["group_size"]) == (grid, 8)
    assert rounded["arms"]["rounding"]["difference"] != 0
    assert all(m["condition"] != "refreshed" for m in done.results["measures"])


def test_the_rounding_arm_is_validated_at_its_exact_weights_like_the_others(regress):
    done = regress(arms=["rounding"], bits=[2])
    curve = done.results["arms"][1]["curves"]["val/mse"]["mean"]
    assert curve[-1] == pytest.approx(measure(done, "validation")["rounding"]["mean"], rel=1e-3)


def test_a_noisy_score_is_the_mean_over_different_draws(regress, monkeypatch):
    add_noise, errors = scoring.add_noise, []

    def watched(model, *arguments):
        add_noise(model, *arguments)
        errors.append(error_on_test_data(model))

    monkeypatch.setattr(scoring, "add_noise", watched)
    done = regress({"trainer.limit_val_batches": 0}, weight_noise=[0.5], noise_draws=3, seeds=2)
    assert len(set(errors)) == 6
    expected = [sum(errors[:3]) / 3, sum(errors[3:]) / 3]
    assert measure(done, "test", "weight_noise")["none"]["values"] == pytest.approx(expected, 1e-4)


def test_without_a_test_step_validation_data_decides_and_the_advice_says_so(regress):
    done = regress({"model": own_code.Untestable})
    assert done.results["measures"][0]["split"] == "validation"
    assert "no test_step" in done.advice


def test_an_arm_can_have_another_optimizer_or_module(regress, events):
    adam = {"optimizer": {"class_path": "torch.optim.Adam", "init_args": {"lr": 0.01}}}
    regress(arms={"adam": adam, "other": {"model": own_code.Untestable}}, validation_only=True)
    (first, _), (second, _) = events("fit")
    assert type(first.trainer.optimizers[0]) is torch.optim.Adam
    assert type(second) is own_code.Untestable


def test_results_keep_relative_paths_relative(regress, tmp_path):
    text = (regress({"data.notes": "my data/notes"}).directory / "results.json").read_text()
    assert "my data/notes" in text
    assert str(tmp_path) not in text
    assert str(Path(__file__).parents[2]) not in text


@pytest.mark.parametrize(
    ("changes", "options", "message", "epochs"),
    [
        ({}, {"metric": "accuracy"}, "'accuracy' is not logged on validation data.*'mse'", 0),
        ({"trainer.num_sanity_val_steps": 0}, {"metric": "acc"}, "'acc' is not logged", 1),
        ({"model": own_code.Untestable, "trainer.limit_val_batches": 0}, {}, "nothing to score", 0),
        ({"trainer.limit_val_batches": 0}, {"titrate": [1]}, "need validation data", 0),
        ({}, {"bits": [4], "group_size": 3}, r"divides none .* \[4, 16\]", 0),
        ({}, {"titrate": [3]}, "below the full run's 3 epochs", 0),
        ({"trainer.callbacks": [STOPPER]}, {}, "conditioned on metric `val_loss`", 1),
        ({"trainer.devices": 2}, {}, "one device.*--jobs", 0),
    ],
)
def test_mistakes_show_before_much_training(regress, events, changes, options, message, epochs):
    with pytest.raises(ValueError, match=message):
        regress(changes, **options)
    assert len(events("epoch")) == epochs


def test_without_validation_data_the_test_verdict_stands_alone(regress):
    done = regress({"trainer.limit_val_batches": 0, "model.batch_norm": True}, bits=[4])
    assert {m["split"] for m in done.results["measures"]} == {"test", "training"}
    assert done.results["target"] is None

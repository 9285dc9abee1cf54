import json
import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from lightning_sdr.data import ParityDataModule
from lightning_sdr.models import LitParityNet
from lightning_sdr.recipes import resolve
from tests.helpers import quiet_trainer

ROOT = Path(__file__).parents[2]
RESULTS = ROOT / "results" / "parity.json"


@pytest.fixture(scope="module")
def example():
    return SimpleNamespace(**runpy.run_path(str(ROOT / "examples" / "parity.py")))


@pytest.mark.parametrize("bits", [2, 5])
def test_each_batch_is_the_whole_truth_table(bits):
    batches = list(ParityDataModule(num_bits=bits, steps_per_epoch=3).train_dataloader())
    assert len(batches) == 3
    patterns, labels = batches[-1]
    table = {
        "".join(map(str, row)): y
        for row, y in zip(patterns.int().tolist(), labels.tolist(), strict=True)
    }
    assert table == {f"{n:0{bits}b}": n.bit_count() % 2 for n in range(2**bits)}


def test_the_net_learns_xor():
    model, trainer = LitParityNet(num_bits=2, learning_rate=2.0), quiet_trainer(max_epochs=1)
    data = ParityDataModule(num_bits=2, steps_per_epoch=150)
    trainer.fit(model, data)
    (scores,) = trainer.test(model, data, verbose=False)
    assert scores["test/accuracy"] == 1
    assert scores["test/loss"] < 0.1


def test_the_batched_nets_train_as_separate_trainers_do(example):
    values = {"learning_rate": 2.0, "momentum": 0.8, "init_scale": 1.5}
    nets = example.train(values, range(3), bits=3, hidden=5, steps=20)
    for seed in (0, 2):
        torch.manual_seed(seed)
        model = LitParityNet(num_bits=3, hidden_units=5, **values)
        quiet_trainer().fit(model, ParityDataModule(num_bits=3, steps_per_epoch=10))
        torch.testing.assert_close([stack[seed] for stack in nets.stacks], list(model.parameters()))


def test_the_batched_nets_draw_their_own_noise(example):
    values = {"learning_rate": 2.0, "momentum": 0.8, "init_scale": 1.5}
    task = {"bits": 2, "hidden": 2, "steps": 3}
    plain = example.train(values, [0, 0], **task).stacks[0]
    noisy = example.train(
        values | {"beta": 0.1, "zeta": 0.9, "sigma_init": 1.0}, [0, 0], **task
    ).stacks[0]
    torch.testing.assert_close(plain[0], plain[1])
    assert not torch.allclose(noisy[0], noisy[1], atol=1e-3)


def test_the_example_reports_both_arms_and_overwrites_nothing(example, capsys):
    argv = ["--bits=2", "--steps=40", "--seeds=20", "--trials=2", "--output=out/parity.json"]
    example.main(argv)
    results = json.loads(Path("out/parity.json").read_text())
    assert results.keys() == json.loads(RESULTS.read_text()).keys()
    assert min(stage["seeds"][0] for stage in results["tuning"]["rounds"]) >= 20
    for arm in results["arms"].values():
        assert arm["interval"][0] <= arm["converged"] / 20 <= arm["interval"][1]
    assert "sdr: " in capsys.readouterr().out
    with pytest.raises(SystemExit):
        example.main(argv)


@pytest.mark.parametrize(("arm", "overlay"), [("none", []), ("sdr", ["--config", "sdr"])])
def test_the_recipe_holds_the_tuned_values(arm, overlay):
    results = json.loads(RESULTS.read_text())
    assert results["format_version"] == 1
    config = resolve(["--config", "parity", *overlay])
    settings = config["model"]["init_args"] | (config["sdr"] or {})
    # An overlay leaves the optimiser alone, so that stays the control's.
    tuned = results["arms"][arm]["values"] | results["arms"]["none"]["values"]
    assert tuned.items() <= settings.items()
    steps = config["trainer"]["max_epochs"] * config["data"]["init_args"]["steps_per_epoch"]
    task = {"bits": settings["num_bits"], "hidden": settings["hidden_units"], "steps": steps}
    assert task.items() <= results["task"].items()


def test_a_model_for_other_patterns_is_refused():
    with pytest.raises(ValueError, match="num_bits is 4, but the data has 3 bits"):
        quiet_trainer().fit(LitParityNet(), ParityDataModule(num_bits=3))


@pytest.mark.parametrize(
    ("make", "bad"),
    [
        (ParityDataModule, {"num_bits": 1}),
        (ParityDataModule, {"num_bits": 64}),
        (ParityDataModule, {"steps_per_epoch": 0}),
        (LitParityNet, {"hidden_units": 0}),
        (LitParityNet, {"init_scale": -1}),
    ],
)
def test_bad_arguments_are_named(make, bad):
    with pytest.raises(ValueError, match=f"^{next(iter(bad))} must be"):
        make(**bad)

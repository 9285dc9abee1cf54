"""Ways of writing a module or its data that a plain fit allows, and so `compare` must."""

from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import Callback
from torch import nn

from lightning_sdr.experiments import compare
from lightning_sdr.experiments.records import Probe
from lightning_sdr.experiments.run.scoring import add_noise, round_to_bits
from tests.data.stand_ins import write_image_folder
from tests.experiments import own_code
from tests.experiments.own_code import Walker
from tests.helpers import averaging_callback


def means_on_test_data(done):
    measures = [m for m in done.results["measures"] if (m["split"], m["metric"]) == ("test", "mse")]
    return [measure["arms"]["none"]["mean"] for measure in measures]


@pytest.mark.parametrize("every_stage", [False, True])
def test_scoring_sees_the_split_that_training_made(regress, events, every_stage):
    task = {"data": own_code.SplitAtRandom}, {"data.every_stage": every_stage}
    regress(*task, weight_noise=[0.1], resume=regress(*task).directory)
    trained_on, *scored_on = (split for _, split in events("split"))
    assert scored_on
    assert all(split == trained_on for split in scored_on)


def test_a_frozen_batch_norm_is_not_measured_again(regress):
    as_trained, *others = means_on_test_data(
        regress({"model": own_code.FrozenNorm}, weight_noise=[1e-6])
    )
    assert others == pytest.approx([as_trained], rel=1e-3)


def test_a_model_that_trips_over_its_nan_has_diverged(regress):
    done = regress({"model": own_code.Likelihood}, arms={"none": [], "wild": {"model.lr": 1e30}})
    assert done.verdicts["wild"].startswith("diverged")


class Masked(own_code.Regressor):
    def __init__(self, floor):
        super().__init__()
        self.bias = nn.Parameter(torch.tensor([[0.0, 0.5, floor]]))

    def forward(self, inputs):
        return super().forward(inputs) * self.bias.softmax(1)[0, 1]


@pytest.mark.parametrize("floor", [-torch.inf, torch.finfo().min])
def test_a_mask_is_no_divergence_and_hides_none(with_objects, floor):
    arms = {"as is": [], "wild": {"model.lr": 1e6}}

    def model(lr=0.05):
        made = Masked(floor)
        made.lr = lr
        return made

    done = with_objects(model=model, arms=arms)
    assert done.results["measures"][0]["arms"]["as is"]["mean"] < 9
    assert done.verdicts["wild"].startswith("diverged")


def test_weight_noise_in_a_score_leaves_a_mask_and_is_sized_without_it():
    layer = nn.Linear(1001, 1, bias=False)
    layer.weight.data = torch.tensor([[-torch.inf, *[2.0] * 1000]])
    add_noise(layer, 0.1, seed=0)
    assert layer.weight[0, 0] == -torch.inf
    assert layer.weight[0, 1:].std().item() == pytest.approx(0.2, rel=0.1)


@pytest.mark.slow
def test_loggers_and_progress_bars_change_nothing(regress):
    callbacks = ["LearningRateMonitor", "RichProgressBar", "ModelSummary"]
    logging = regress({"model": own_code.Logging, "trainer.callbacks": callbacks})
    assert means_on_test_data(logging) == means_on_test_data(regress())


@pytest.mark.parametrize("in_sanity_check", [True, False])
def test_a_metric_that_a_callback_logs_can_be_the_main_one(with_objects, in_sanity_check):
    class Size(Callback):
        def on_validation_epoch_end(self, trainer, module):
            if in_sanity_check or not trainer.sanity_checking:
                self.log("size", module.network[0].weight.norm())

        on_test_epoch_end = on_validation_epoch_end

    done = with_objects(trainer={"callbacks": [Size()]}, metric="size", mode="min")
    (arm,) = done.results["arms"]
    score = done.results["measures"][0]["arms"]["as is"]["mean"]
    assert score == pytest.approx(arm["curves"]["val/size"]["mean"][-1], rel=1e-3)
    assert "val/mse" in arm["curves"]


def test_a_metric_that_only_test_step_logs_can_be_the_main_one(with_objects):
    class Translator(own_code.Regressor):
        def test_step(self, batch, batch_idx):
            self.log("test_bleu", 0.25)

    (main, _) = with_objects(model=Translator, metric="bleu").results["measures"]
    assert (main["split"], main["mode"], main["arms"]["as is"]["mean"]) == ("test", "max", 0.25)


def test_another_name_in_test_step_shows_after_one_run(with_objects, events):
    with pytest.raises(ValueError, match=r"not logged on test data.*'gap'"):
        with_objects(model=lambda: Walker(test_name="test/gap"), data=None, metric="error", seeds=3)
    assert len(events("fit")) == 1


def test_early_stopping_tests_the_averaged_weights_that_validated_best(with_objects, events):
    trainer = {"max_epochs": 6, "callbacks": [averaging_callback("WeightAveraging")()]}
    with_objects(model=Walker, data=None, metric="error", trainer=trainer, early_stopping=True)
    # The mean of 1 to 6, then that of 1 to 3.
    assert [weight for _, weight in events("tested")] == [3.5, 2]


def test_a_folder_of_images_with_no_test_labels_is_judged_on_validation_data(no_page):
    write_image_folder(Path("photos"), counts={"train": 30})
    Path("photos/test").mkdir()
    Path("photos/test/unlabelled.png").write_bytes(next(Path("photos").rglob("*.png")).read_bytes())
    small = {"data.root": "photos", "data.image_size": 8, "trainer.max_epochs": 1}
    done = compare(["quickstart", "image-folder", small], arms={"none": []}, seeds=1, quiet=True)
    assert "no test data" in done.advice


def test_rounding_a_model_without_a_matrix_is_refused():
    with pytest.raises(ValueError, match="LayerNorm has none"):
        round_to_bits(nn.LayerNorm(3), Probe("test", bits=4))

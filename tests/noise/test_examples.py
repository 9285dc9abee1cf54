import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

from examples import dropout_as_sdr, plain_loop, stochastic_delta_rule
from tests.data.stand_ins import write_image_folder
from tests.helpers import free_port

# Predicting 0 everywhere has an error of 0.52.
LEARNED = 0.03


def numbers_after(word, text):
    return [float(number) for number in re.findall(rf"{word} ([-+.\de]+)", text)]


@pytest.mark.parametrize("example", [plain_loop, stochastic_delta_rule])
def test_the_example_learns(example, capsys):
    example.main()
    (error,) = numbers_after("error", capsys.readouterr().out)
    assert error < LEARNED


@pytest.mark.slow
def test_the_example_learns_under_ddp(monkeypatch):
    monkeypatch.setenv("MASTER_PORT", str(free_port()))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    command = [sys.executable, stochastic_delta_rule.__file__, "--devices", "2"]
    said = subprocess.check_output(command, text=True, timeout=300)
    first, second = numbers_after("noise to weight", said)
    assert first == second > 0
    assert max(numbers_after("error", said)) < LEARNED


def test_fine_tuning_starts_from_the_weights_and_keeps_its_noise():
    from safetensors.torch import save_file
    from torchvision.models import resnet18

    from examples import fine_tune

    weights = resnet18().state_dict()
    save_file(weights, "resnet.safetensors")
    start = fine_tune.FineTuner(weights="resnet.safetensors").network.conv1.weight
    assert torch.equal(start, weights["conv1.weight"])
    write_image_folder(Path("images"))
    arguments = ["images", "--epochs=1", "--image-size=16", "--weights=resnet.safetensors"]
    figures = fine_tune.main(arguments)
    assert 0.05 < figures["noise_to_weight"] < 0.1
    assert figures["test/loss"] > 0


@pytest.mark.parametrize("p", [0.2, 0.5])
@pytest.mark.parametrize(
    ("layer", "dropout", "shape"),
    [(nn.Linear(30, 4), nn.Dropout, (1, 30)), (nn.Conv2d(30, 4, 3), nn.Dropout2d, (1, 30, 5, 5))],
)
def test_dropout_is_a_weight_draw_forward_but_not_backward(layer, dropout, shape, p):
    example = torch.randn(shape)
    dropped = dropout(p)(example)
    kept = dropped.reshape(30, -1).any(1)
    drawn = dropout_as_sdr.dropout_draw(layer.weight, kept.float(), p)
    output = torch.func.functional_call(layer, {"weight": drawn}, example)
    torch.testing.assert_close(output, layer(dropped))
    assert torch.autograd.grad(output.sum(), drawn)[0][:, ~kept].ne(0).all()
    assert torch.autograd.grad(layer(dropped).sum(), layer.weight)[0][:, ~kept].eq(0).all()


def test_the_dropout_example_finds_no_gap(capsys):
    dropout_as_sdr.main()
    linear, convolution = numbers_after("gap", capsys.readouterr().out)
    assert max(linear, convolution) < 1e-5

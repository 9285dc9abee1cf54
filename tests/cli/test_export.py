import json
import re
import shlex
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from PIL import Image

from tests.cli.commands import (
    PHOTOS,
    QUIET,
    REPOSITORY,
    load,
    read_csv,
    refusal,
    rows_of,
    run,
    run_python,
    write_photos,
)


def pixels_of(rows):
    return np.stack([Image.open(row["path"]).convert("RGB") for row in rows]).transpose(0, 3, 1, 2)


def in_onnx_runtime(path, images):
    return onnxruntime.InferenceSession(path).run(["probabilities"], {"images": images})[0]


def in_torch(path, images):
    return torch.export.load(path).module()(torch.from_numpy(images)).detach().numpy()


def assert_agrees(probabilities, rows, model_path):
    classes = json.loads(Path(f"{model_path}.json").read_text())["classes"]
    assert [classes[label] for label in probabilities.argmax(1)] == [row["class"] for row in rows]
    expected = [float(row["probability"]) for row in rows]
    assert probabilities.max(1).tolist() == pytest.approx(expected, abs=2e-5)


@pytest.mark.parametrize(("kind", "runtime"), [("onnx", in_onnx_runtime), ("pt2", in_torch)])
def test_an_exported_model_predicts_as_predict_does(kind, runtime, photo_run, capsys):
    rows = read_csv(rows_of(f"predict {photo_run} photos/test", capsys)["predictions"])
    path = rows_of(f"export {photo_run} --format {kind}", capsys)["model"]
    for some in (rows, rows[:1]):
        assert_agrees(runtime(path, pixels_of(some)), some, path)


def test_after_rounding_the_export_holds_torchaos_integers(capsys):
    write_photos()
    saver = "--trainer.callbacks+=ModelCheckpoint --trainer.callbacks.save_weights_only true"
    rule = "--weight_noise.rule.bits 3 --weight_noise.rule.grid torchao"
    checkpoint = Path(
        rows_of(f"fit {PHOTOS} --config rounding {rule} {saver}", capsys)["checkpoint"]
    )
    layer = torch.nn.Linear(192, 16, bias=False)
    exact = load(checkpoint)["callbacks"]["WeightNoiseCallback"]["exact"]
    layer.load_state_dict({"weight": exact["network.fc1.weight"]})
    ao = pytest.importorskip("torchao.quantization")
    ao.quantize_(layer, ao.IntxWeightOnlyConfig(weight_dtype=torch.int3, granularity=ao.PerAxis(0)))

    run(f"export {checkpoint} --output model.onnx")
    stored = {
        t.name: onnx.numpy_helper.to_array(t) for t in onnx.load("model.onnx").graph.initializer
    }
    assert np.array_equal(stored["model.network.fc1.weight.integers"], layer.weight.qdata)
    assert np.array_equal(stored["model.network.fc1.weight.scales"], layer.weight.scale)
    assert "model.network.fc1.weight" not in stored

    run(f"predict {checkpoint} photos/test --output out.csv")
    rows = read_csv("out.csv")
    assert_agrees(in_onnx_runtime("model.onnx", pixels_of(rows)), rows, "model.onnx")
    (weights_only,) = checkpoint.parent.glob("epoch*")
    assert rows_of(f"export {weights_only}", capsys)["rounded"].startswith("2 tensors")


def test_int8_activations_are_reported_and_need_a_rounded_run(photo_run, capsys):
    int8 = "--output model.onnx --int8_activations true"
    assert "--config rounding" in refusal(f"export {photo_run} {int8}", capsys)
    checkpoint = rows_of(f"fit {PHOTOS} --config rounding", capsys)["checkpoint"]
    assert rows_of(f"export {checkpoint} {int8}", capsys)["int8"].startswith("2 weights multiply")
    assert "MatMulInteger" in {node.op_type for node in onnx.load("model.onnx").graph.node}
    rows = read_csv(rows_of(f"predict {checkpoint} photos/test", capsys)["predictions"])
    got = in_onnx_runtime("model.onnx", pixels_of(rows)).max(1).tolist()
    assert got == pytest.approx([float(row["probability"]) for row in rows], abs=0.02)


def test_an_export_that_was_killed_between_its_two_files_can_be_run_again(photo_run):
    run(f"export {photo_run} --output whole.pt2")
    Path("model.pt2.json").write_bytes(Path("whole.pt2.json").read_bytes())
    run(f"export {photo_run} --output model.pt2")
    images = np.zeros((1, 3, 8, 8), "uint8")
    assert np.array_equal(in_torch("model.pt2", images), in_torch("whole.pt2", images))


@pytest.mark.parametrize("kind", ["onnx", "pt2"])
def test_a_model_that_gives_nan_is_not_exported(kind, photo_run, capsys):
    checkpoint = load(photo_run / "checkpoints/last.ckpt")
    checkpoint["state_dict"]["network.fc1.weight"][0, 0] = torch.nan
    torch.save(checkpoint, "diverged.ckpt")
    assert "NaN" in refusal(f"export diverged.ckpt --output model.{kind}", capsys)
    assert not list(Path().glob("*model*"))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["onnx", "pt2"])
def test_a_full_disk_ends_in_one_line_and_leaves_nothing(kind, photo_run):
    pytest.importorskip("resource")
    code = (
        "import resource, sys; from lightning_sdr.cli import main; sys.dont_write_bytecode = True; "
        "resource.setrlimit(resource.RLIMIT_FSIZE, (9000, 9000)); main(sys.argv[1:])"
    )
    done = run_python(f"-c {shlex.quote(code)} export {photo_run} --output model.{kind}")
    assert done.returncode == 1
    assert done.stderr.splitlines()[-1].startswith(f"error: Cannot write model.{kind}")
    assert "Traceback" not in done.stderr
    assert not list(Path().glob("*model*"))


@pytest.mark.slow
@pytest.mark.parametrize(
    "model",
    [
        "convnet-cifar10",
        "bn-comparison-cifar10 --model.batch_norm true --model.channels_last true",
        "densenet40-cifar10 --model.depth 7 --model.memory_efficient true",
        "densenet40-cifar10 --model.depth 7 --model.channels_last true --config rounding",
        "convnet-cifar10 --config rounding --trainer.precision bf16-true",
    ],
)
def test_each_kind_of_layer_survives_export(model, capsys):
    write_photos()
    data = "--config image-folder --data.root photos --data.image_size 8"
    saved = rows_of(f"fit --config {model} {data} {QUIET} --trainer.max_epochs 1", capsys)
    run(f"predict {saved['checkpoint']} photos/test --output out.csv")
    run(f"export {saved['checkpoint']} --output model.onnx")
    rows = read_csv("out.csv")
    assert_agrees(in_onnx_runtime("model.onnx", pixels_of(rows)), rows, "model.onnx")


@pytest.mark.slow
def test_a_program_runs_where_nothing_of_ours_can_be_imported(photo_run):
    run(f"export {photo_run} --output model.pt2")
    code = (
        "import sys, torch; sys.modules.update(lightning_sdr=None, lightning=None); "
        "images = torch.zeros(3, 3, 8, 8, dtype=torch.uint8); "
        "print(*torch.export.load('model.pt2').module()(images).shape)"
    )
    done = run_python(f"-c {shlex.quote(code)}")
    assert done.stdout == "3 2\n", done.stderr


def test_bad_requests_are_refused_and_overwrite_nothing(photo_run, capsys, monkeypatch):
    Path("taken.pt2.json").write_text("mine")
    monkeypatch.setattr("lightning_sdr.formats.onnx.find_spec", lambda name: None)
    for line, message in [
        ("", "Give a run's folder"),
        (f"{photo_run} model.onnx", "did you mean --output model.onnx?"),
        (f"{photo_run} --output model.pt", "must end in .pt2 or .onnx"),
        (f"{photo_run} --output model.pt2 --format onnx", "must end in .onnx"),
        (f"{photo_run} --format tflite", "invalid choice"),
        (f"{photo_run} --output taken.pt2", "taken.pt2.json exists already"),
        (f"{photo_run} --int8_activations true", "needs ONNX"),
        (f"{photo_run} --output model.onnx --int8_activations some", "invalid choice"),
        (f"{photo_run} --output model.onnx", "pip install onnx onnxscript"),
    ]:
        assert message in refusal(f"export {line}", capsys)
    assert Path("taken.pt2.json").read_text() == "mine"


@pytest.mark.slow
@pytest.mark.parametrize("weights", ["false", "true"], ids=["random", "downloaded"])
def test_the_tutorials_three_commands_and_its_program(weights):
    text = (REPOSITORY / "docs/tutorial.md").read_text(encoding="utf-8")
    blocks = re.findall(r"```sh\n(lightning-sdr .*?)```", text, re.DOTALL)
    fit, predict, export = (block.removeprefix("lightning-sdr ") for block in blocks)
    write_photos()
    write_photos(".", splits=["new-photos"])
    small = "--data.image_size 32 --model.backbone test_resnet.r160_in1k --trainer.max_epochs 1"
    real = "--data.image_size 32 --data.batch_size 6"
    run(f"{fit} {QUIET} --model.weights {weights} {real if weights == 'true' else small}")
    run(predict)
    run(export)
    rows = {row["path"]: row for row in read_csv("predictions.csv")}
    assert len(rows) == 40
    if weights == "true":
        assert sum(row["class"] == Path(path).parent.name for path, row in rows.items()) >= 36

    program = {}
    exec(re.search(r"```python\n(.*?)```", text, re.DOTALL)[1].rpartition("print(")[0], program)
    for path in ("new-photos/cat/0.png", "new-photos/dog/0.png"):
        name, probability = program["classify"](path)
        assert name == rows[path]["class"]
        assert probability == pytest.approx(float(rows[path]["probability"]), abs=2e-5)

"""The manual's code runs, and does what the pages say."""

import re
import shutil
import sys
from pathlib import Path

import pytest
import torch

from lightning_sdr import WeightNoiseCallback
from lightning_sdr.cli import main
from lightning_sdr.experiments import comparison
from lightning_sdr.experiments.plan.planning import make_plan
from tests import manual_support
from tests.callbacks.sdr_support import Probe, fit, standstill
from tests.cli.commands import PHOTOS, QUIET, REPOSITORY, rows_of, run
from tests.data.stand_ins import work_offline
from tests.manual_support import PAGES, blocks, commands, readers_objects, write_readers_files

# These have a test of their own, below or beside what they describe.
CHECKED_CLOSELY = {"first-steps.md", "low-bit.md", "own-rule.md", "tutorial.md"}
BRIEFLY = ["--trainer.max_epochs", "1", *QUIET.split()]


@pytest.fixture
def readers_project(monkeypatch):
    work_offline(monkeypatch)
    monkeypatch.setitem(sys.modules, "my_project", manual_support)
    write_readers_files()


def run_python_of(page):
    names = readers_objects()
    for block in blocks(page):
        exec(compile(block, page, "exec"), names)
    return names


def pages_with(contents, but=()):
    return [page for page in PAGES if contents(page) and page not in but]


@pytest.mark.parametrize("page", pages_with(blocks, but=CHECKED_CLOSELY))
def test_the_python_runs(page, readers_project):
    if "to_torchao(" in "".join(blocks(page)):
        pytest.importorskip("torchao")
    if page == "hugging-face.md":
        pytest.importorskip("compressed_tensors")
    run_python_of(page)


def needs_only_the_readers_files(arguments):
    small = {"quickstart", "my_project.Net", "logistic-libsvm", "parity", "--start_from"}
    return bool(small & set(arguments))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*is longer than the run of 1 epochs")
@pytest.mark.parametrize("page", pages_with(commands, but={"tutorial.md", "results.md"}))
def test_the_commands_run_or_if_they_need_a_download_are_planned(
    page, readers_project, monkeypatch
):
    for arguments in commands(page):
        if arguments[0] in ("predict", "export", "plot") and not Path(arguments[1]).exists():
            run(f"fit {PHOTOS}")
            shutil.copytree("runs/quickstart-image-folder/version_0", arguments[1])
        if arguments[0] not in ("fit", "compare") or "--ckpt_path" in arguments:
            main(arguments)
        elif needs_only_the_readers_files(arguments):
            main([*arguments, *BRIEFLY, *(["--seeds", "1"] if arguments[0] == "compare" else [])])
        elif arguments[0] == "fit":
            main([*arguments, "--print_config"])
        else:
            with monkeypatch.context() as patch:
                patch.setattr(shutil, "which", lambda command: command)  # Slurm's.
                patch.setattr(comparison, "carry_out", plan_only)
                main(arguments)


def plan_only(given, command):
    assert len(make_plan(given).arms) > 1


def test_the_readers_own_configs_train(readers_project, capsys):
    recipe, rule = blocks("training.md", "yaml")
    Path("net.yaml").write_text(recipe)
    Path("rule.yaml").write_text(rule)
    command = re.search("for: lightning-sdr (.*)", recipe)[1]
    assert "sdr/sigma_mean" in rows_of(f"{command} {' '.join(BRIEFLY)}", capsys)
    rows = rows_of(f"fit --config quickstart --config rule.yaml {' '.join(BRIEFLY)}", capsys)
    entry = torch.load(rows["checkpoint"])["callbacks"]["WeightNoiseCallback"]
    assert entry["perturbed"]
    assert not any("classifier" in name for name in entry["perturbed"])


@pytest.mark.slow
def test_the_first_tutorial_comes_out_as_it_says():
    names = run_python_of("first-steps.md")
    assert names["trainer"].callback_metrics["val_acc"] > 0.9
    assert 0 < names["noise"].summary()["noise_to_weight"] < 0.01
    assert "keep the baseline, plain" in names["first"].advice
    assert names["second"].advice.startswith("With 2-bit weights: Use rounding.")
    assert "WeightNoiseCallback(rule=Rounding(bits=2, grid='signed'))" in names["second"].advice


def test_the_first_tutorial_begins_with_the_readmes_line():
    assert blocks("first-steps.md")[0].splitlines()[-1] == blocks("README.md")[0].splitlines()[-1]


def test_the_readme_leads_to_every_page():
    linked = set(re.findall(r"\(docs/([\w-]+\.md)", PAGES["README.md"]))
    assert {page.name for page in REPOSITORY.glob("docs/*.md")} - linked == {"api.md"}


def test_the_rules_on_the_page_train():
    names = {}
    *rules, _plot = blocks("own-rule.md")
    for block in rules:
        exec(block, names)
        module = Probe(standstill)
        fit(module, names["callback"])
        assert all(module.drew_noise())
        module.assert_unmoved()


def test_the_varied_rule_drains_early_layers_faster():
    names = {}
    exec("".join(blocks("own-rule.md")[:-1]), names)
    callback = WeightNoiseCallback(names["SquaredGradient"](sigma_init=1.0, max_ratio=None))
    module = Probe(standstill)
    module.training_step = lambda batch, batch_idx: 0 * module.net(torch.ones(5)).sum()
    fit(module, callback, max_epochs=1)
    first, *_, last = (sigma.mean().item() for sigma in callback.sigma.values())
    assert (first, last) == pytest.approx(((0.9 * 0.7) ** 2, 0.7**2))


def test_the_plot_has_a_curve_for_each_tensor():
    names = run_python_of("own-rule.md")
    curves = {line.get_label(): line.get_ydata() for line in names["plt"].gca().lines}
    names["plt"].close()
    assert list(curves) == [name for name, _ in names["model"].named_parameters()]
    assert all(curve[0] > curve[-1] > 0 for curve in curves.values())
    assert Path("sigma.png").is_file()

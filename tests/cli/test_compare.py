import json
import shutil
from pathlib import Path

import pytest

from lightning_sdr.cli import main
from lightning_sdr.experiments.plan import settings

FIXTURES = Path(__file__).parents[1] / "fixtures"
SHORT = ["--config", "quickstart", "--trainer.max_epochs", "1", "--data.train_size=128"]


@pytest.mark.slow
def test_compare_writes_its_three_files_and_plot_draws_the_same_report(capsys):
    options = ["--arms", "sdr", "--seeds", "4", "7", "--grid", "model.learning_rate=1e-9,0.05"]
    main(["compare", *options, *SHORT, "--sdr.beta", "0.2", "--output", "my results"])
    printed = capsys.readouterr()
    (folder,) = Path("my results").glob("quickstart-*")
    results = json.loads((folder / "results.json").read_text())
    assert results["seeds"] == [4, 7]
    assert [arm["chosen"] for arm in results["arms"]] == [{"model.learning_rate": 0.05}] * 2
    assert results["arms"][1]["changes"]["sdr.beta"] == 0.2
    assert results["measures"][0]["arms"]["sdr"]["verdict"] in printed.out
    assert str(folder / "report.html") in printed.out
    assert printed.out.lstrip().startswith(results["advice"][0]["text"])
    assert printed.err.startswith("6 runs, 1 at a time")
    assert "on disk" in printed.err
    assert "left)" in printed.err
    assert (folder / "results.csv").read_text().startswith("arm,split,metric")

    main(["plot", str(folder), "--output", "again.html"])
    assert Path("again.html").read_bytes() == (folder / "report.html").read_bytes()


@pytest.mark.parametrize(
    ("seeds", "opening"),
    [
        ("1", "1 run, of the arm none."),
        ("2", "2 runs, 1 at a time, of the arms none.\nOn a CPU, --jobs 2 would train 2 of"),
    ],
)
def test_no_more_jobs_are_suggested_than_there_are_runs(seeds, opening, monkeypatch, capsys):
    monkeypatch.setattr("os.cpu_count", lambda: 64)
    main(["compare", *SHORT, "--config", "{compare: {arms: {none: []}}}", "--seeds", seeds])
    printed = capsys.readouterr().err
    assert printed.startswith(opening)
    assert ("--jobs" in printed) == (seeds == "2")


def test_plot_draws_a_fit():
    main(["fit", *SHORT, "--config", "evolutional-dropout", "--trainer.enable_progress_bar=false"])
    (folder,) = Path("runs").glob("*/version_0")
    main(["plot", str(folder)])
    page = (folder / "report.html").read_text(encoding="utf-8")
    for part in ("Test accuracy", "Learning curves", "Dropout probabilities", "train_size: 128"):
        assert part in page


def test_plot_reads_a_history_of_the_first_format():
    main(["plot", str(shutil.copytree(FIXTURES / "history-v1", "old run"))])
    assert "Weight noise" in Path("old run/report.html").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["compare"], "needs a config"),
        (["compare", *SHORT, "--seeds", "many"], "--seeds: invalid int value"),
        (["compare", *SHORT, "--grid", "model.momentum"], "--grid takes KEY=A,B"),
        (["compare", *SHORT, "--jobs", "0"], "jobs must be an integer from 1 to 256"),
        (["compare", *SHORT, "--slurm", "gpu"], "--slurm takes KEY=VALUE"),
        (["compare", *SHORT, "--model.momentum"], "--model.momentum needs a value"),
        (["compare", *SHORT, "--seed", "3"], "did you mean --seeds?"),
        (["compare", *SHORT, "--group-size=32"], "did you mean --group_size?"),
        (["compare", "--model", "no.Such"], "no.Such"),
        (["plot", "nowhere"], "nowhere does not exist"),
        (["plot", "."], "holds no history.json or results.json"),
        (["plot", "cut.json"], "cut.json is not a JSON file"),
        (["plot", "other.json"], "not a lightning-sdr results file"),
        (["plot", "newer.json"], "format version 99"),
        (["plot", "other.json", "--output", "other.json"], "must name an .html file"),
    ],
)
def test_bad_input_gets_one_line(arguments, message, capsys):
    Path("cut.json").write_text('{"format":')
    Path("other.json").write_text("[]")
    Path("newer.json").write_text('{"format": "lightning-sdr results", "version": 99}')
    with pytest.raises(SystemExit, match="2"):
        main(arguments)
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


def test_a_fault_of_ours_is_not_shown_as_the_users(monkeypatch):
    # Our own call of this built-in then raises a ValueError.
    monkeypatch.setattr(settings, "bare_name", int)
    with pytest.raises(ValueError, match="invalid literal"):
        main(["compare", *SHORT])

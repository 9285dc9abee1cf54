import base64
import csv
import io
import json
from html.parser import HTMLParser
from pathlib import Path
from xml.etree import ElementTree

import pytest
from rich.console import Console

from lightning_sdr.experiments.records import RESULTS
from lightning_sdr.experiments.report.page import comparison_page
from lightning_sdr.experiments.report.tables import robustness_note
from lightning_sdr.experiments.report.text import print_results, results_csv

FIXTURE = Path(__file__).parents[1] / "fixtures" / "results-v1.json"
ODD_NAME = "=_<b>[/red] $x^$ é & :smile:"


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.texts, self.sources = set(), [], []
        self.feed(html)

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        self.sources += [value for name, value in attrs if name in ("src", "href")]

    def handle_data(self, data):
        self.texts.append(data)

    def plot_texts(self):
        images = [base64.b64decode(source.partition(",")[2]) for source in self.sources]
        return [text for image in images for text in ElementTree.fromstring(image).itertext()]


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    path = tmp_path_factory.mktemp("renamed") / "results.json"
    path.write_text(FIXTURE.read_text().replace('"dropout"', json.dumps(ODD_NAME)))
    return RESULTS.read(path)


@pytest.fixture(scope="module")
def page(results):
    return Page(comparison_page(results))


def test_the_first_format_draws_every_part_in_one_file(page):
    assert all(source.startswith("data:image/svg+xml;base64,") for source in page.sources)
    assert not page.tags & {"script", "link"}
    assert {"identical to none: not run", "diverged in 2 of 2 seeds"} <= set(page.texts)
    assert {
        "Test accuracy",
        "Test accuracy after rounding",
        "Test accuracy under weight noise",
        "Training loss",
        "Validation accuracy",
        "Noise to weight (rms σ / rms μ)",
        "σ in sdr: start (line), end (filled)",
        "network.dropout1",
        "length of the run, in epochs",
    } <= set(page.plot_texts())


def test_names_stay_text_in_the_page_and_its_plots(page):
    assert "b" not in page.tags
    assert ODD_NAME in page.texts
    assert ODD_NAME in page.plot_texts()


def test_names_stay_text_in_the_terminal(results):
    output = io.StringIO()
    print_results(results, Path("report.html"), Console(file=output))
    assert ODD_NAME in output.getvalue()
    assert output.getvalue().startswith("\nWith 3-bit weights: No arm was shown to help")


def test_the_csv_has_the_numbers_as_numbers_and_no_formula(results):
    rows = list(csv.DictReader(io.StringIO(results_csv(results))))
    assert len(rows) == len(results.measures) * len(results.arms)
    row = next(row for row in rows if row["arm"] == f"'{ODD_NAME}")
    scores = results.measures[0].arms[ODD_NAME]
    assert (float(row["low"]), float(row["high"])) == scores.interval
    assert [float(row["seed_0"]), float(row["seed_1"])] == scores.values
    assert row["low"].startswith("-")


def test_the_first_format_names_its_grid_and_loses_the_tables_that_do_not_apply(page):
    text = " ".join(page.texts)
    assert "At 3 bits, weights were rounded to a symmetric grid" in text
    assert "BatchNorm" not in text


def with_todays_words(measure):
    if measure["split"] != "training":
        return measure
    return json.loads(json.dumps(measure).replace("better", "lower").replace("worse", "higher"))


def test_no_training_loss_is_called_better_or_worse():
    stored = json.loads(FIXTURE.read_text())
    (training,) = (one for one in stored["measures"] if one["split"] == "training")
    training["arms"]["sdr"]["verdict"], training["arms"]["dropout"]["verdict"] = "better", "worse"
    Path("results.json").write_text(json.dumps(stored))
    print_results(RESULTS.read(Path("results.json")), Path(), Console(file=(text := io.StringIO())))
    table = text.getvalue().partition("Final training loss")[2].partition("\n\n")[0]
    assert {"lower", "higher"} <= {row.split()[-1] for row in table.splitlines()}
    assert "better" not in table


@pytest.mark.parametrize(
    "path", sorted(FIXTURE.parents[2].glob("results/*/results.json")), ids=lambda p: p.parent.name
)
def test_published_results_keep_every_verdict(path):
    written, read = json.loads(path.read_text()), RESULTS.contents(RESULTS.read(path))
    assert read["measures"][0]["arms"] == written["measures"][0]["arms"]
    expected = json.dumps([with_todays_words(measure)["arms"] for measure in written["measures"]])
    assert [measure["arms"] for measure in read["measures"]] == json.loads(expected)


@pytest.mark.parametrize(
    ("old", "new", "field"),
    [
        ('"measures":', '"gone":', "`measures`"),
        ('"baseline":"none"', '"baseline":"nothing"', "`baseline`"),
        ('"mean":0.36351', '"mean":"high"', r"measures\[0\].arms.*mean"),
        ('"mean":0.36351', '"mean":NaN', r"measures\[0\].arms.*mean"),
        ("[0.36212,0.3649]", "[0.36212]", r"measures\[0\].arms.none.values"),
        ('"level":3', '"level":null', "`level`"),
        ('"x":[1.0,2.0]', '"x":[1.0]', r"`x`.*arms\[0\].curves"),
        ('{"name":"sdr"', '{"name":"other"', r"measures\[0\].arms"),
    ],
)
def test_an_edited_file_is_named_with_its_field(old, new, field):
    Path("edited.json").write_text(FIXTURE.read_text().replace(old, new, 1))
    with pytest.raises(ValueError, match=f"edited.json is damaged.*{field}"):
        RESULTS.read(Path("edited.json"))


@pytest.mark.parametrize(("version", "grid"), [(2, "torchao"), (3, "signed"), (4, "signed")])
def test_later_formats_are_read_whole_and_keep_the_name_of_their_grid(version, grid):
    path = FIXTURE.with_name(f"results-v{version}.json")
    written, read = json.loads(path.read_text(encoding="utf-8")), RESULTS.read(path)
    written |= {"version": 4, "measures": list(map(with_todays_words, written["measures"]))}
    contents = RESULTS.contents(read)
    for arm, stored in zip(contents.pop("arms"), written.pop("arms"), strict=True):
        assert {key: arm[key] for key in stored} == stored
    assert contents == written
    assert {measure.grid for measure in read.measures} == {None, grid}
    assert grid in robustness_note(read)
    assert read.norms_follow_rounding == (version == 4)

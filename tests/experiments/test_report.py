import base64
import csv
import io
import json
from html.parser import HTMLParser
from pathlib import Path
from xml.etree import ElementTree

import pytest
from rich.console import Console

from lightning_sdr.experiments.report import comparison_report
from lightning_sdr.experiments.results import read_results
from lightning_sdr.experiments.tables import print_tables, results_csv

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
def results():
    text = json.dumps(read_results(FIXTURE))
    return json.loads(text.replace('"dropout"', json.dumps(ODD_NAME)))


@pytest.fixture(scope="module")
def page(results):
    return Page(comparison_report(results))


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
    print_tables(results, Console(file=output))
    assert ODD_NAME in output.getvalue()


def test_the_csv_has_the_numbers_as_numbers_and_no_formula(results):
    rows = list(csv.DictReader(io.StringIO(results_csv(results))))
    assert len(rows) == len(results["measures"]) * len(results["arms"])
    row = next(row for row in rows if row["arm"] == f"'{ODD_NAME}")
    scores = results["measures"][0]["arms"][ODD_NAME]
    assert [float(row["low"]), float(row["high"])] == scores["interval"]
    assert [float(row["seed_0"]), float(row["seed_1"])] == scores["values"]
    assert row["low"].startswith("-")

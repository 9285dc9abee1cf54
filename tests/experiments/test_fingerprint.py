"""Which changes to code make a stored run stale."""

import importlib
import sys
from pathlib import Path
from types import ModuleType

import pytest
import torch

from lightning_sdr import StochasticDeltaRule
from lightning_sdr.experiments.plan import fingerprint as fingerprints
from lightning_sdr.experiments.plan.fingerprint import fingerprint
from lightning_sdr.models import LitMLP

NET = """
import my_layers
from my_layers import scale
RATE, CALLS = 0.1, []

class Net:
    width = 8

    def loss(self, x, power=2):
        '''Squared.'''
        from my_late import shift
        CALLS.append(x)
        return scale(my_layers.block(x)) * RATE + shift

    @property
    def depth(self):
        return 3

def main():
    return 'seeds=5'
"""
LAYERS = "def scale(x): return 11 * x\ndef block(x): return x + 12\ndef unused(): return 13"


@pytest.fixture
def edited(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    files = {"my_net": NET, "my_layers": LAYERS, "my_late": "shift = 14"}

    def load(old="", new=""):
        for name, source in files.items():
            Path(f"{name}.py").write_text(source.replace(old, new))
        importlib.invalidate_caches()
        try:
            return fingerprint(importlib.import_module("my_net").Net)
        finally:
            for name in files:
                sys.modules.pop(name, None)

    return load


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("0.1", "0.2"),
        ("width = 8", "width = 9"),
        ("power=2", "power=3"),
        ("return 3", "return 4"),
        ("11 * x", "11 + x"),
        ("x + 12", "x + 21"),
        ("14", "41"),
    ],
)
def test_an_edit_that_the_model_can_reach_changes_it(edited, old, new):
    assert edited(old, new) != edited()


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("class Net:", "# Wider?\n\nclass Net:"),
        ("'''Squared.'''", ""),
        ("seeds=5", "seeds=9"),
        ("13", "31"),
        ("0.1, []", "0.1, [1, 2]"),
    ],
)
def test_any_other_edit_does_not(edited, old, new):
    assert edited(old, new) == edited()


def test_a_class_without_a_file_is_known_by_its_methods(monkeypatch):
    notebook = ModuleType("notebook")
    monkeypatch.setitem(sys.modules, "notebook", notebook)

    def of(factor):
        exec(f"class Net:\n    def loss(self, x): return {factor} * x", vars(notebook))
        return fingerprint(notebook.Net)

    assert of(1) == of(1) != of(1000)


@pytest.mark.parametrize(
    "make",
    [float, lambda n: {"lr": n}, lambda n: {str(n)}, lambda n: torch.full((3,), n).bfloat16()],
)
def test_a_factory_is_known_by_the_values_that_it_holds(make):
    def factory(value):
        return lambda: value

    first, again, other = (fingerprint(factory(make(n))) for n in (1, 1, 2))
    assert first == again != other


def test_an_edit_of_ours_counts_only_for_the_runs_that_use_it(monkeypatch):
    before = fingerprint(LitMLP), fingerprint(StochasticDeltaRule)
    read = fingerprints._our_module

    def with_another_engine(name):
        return ("edited", read(name)[1]) if name == "lightning_sdr.noise.engine" else read(name)

    monkeypatch.setattr(fingerprints, "_our_module", with_another_engine)
    assert fingerprint(LitMLP) == before[0]
    assert fingerprint(StochasticDeltaRule) != before[1]


def test_an_edit_at_the_end_of_a_long_chain_of_calls_changes_it():
    def chain(last):
        names = {"__name__": "__main__"}
        exec("".join(f"def f{n}(): return f{n + 1}()\n" for n in range(2000)), names)
        exec(f"def f2000(): return {last}", names)
        return fingerprint(names["f0"])

    assert chain(1) == chain(1) != chain(2)


@pytest.mark.parametrize("installed", [True, False])
def test_a_library_outside_site_packages_is_not_followed(installed, monkeypatch):
    Path("library").mkdir()
    if installed:
        Path("library-1.0.dist-info").mkdir()
    library = ModuleType("library")
    library.__file__ = str(Path("library/__init__.py").absolute())
    monkeypatch.setitem(sys.modules, "library", library)
    found = set()
    for value in (1, 2):
        exec(f"def function(): return {value}", vars(library))
        found.add(fingerprint(library.function))
    assert len(found) == (1 if installed else 2)

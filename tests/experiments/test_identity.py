"""Which changes to code make a stored run stale."""

import importlib
import os
import subprocess
import sys
import threading
from importlib.util import spec_from_file_location
from pathlib import Path
from types import ModuleType

import pytest
import torch

from lightning_sdr.experiments.plan.identity import Identifier, noting_logs


def fingerprint(value):
    return Identifier().identify(value)[0]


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


def test_the_same_text_loaded_again_does_not(edited):
    assert edited() == edited()


def test_what_is_loaded_counts_as_well_as_what_the_file_says(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setitem(sys.modules, "my_loss", None)
    del sys.modules["my_loss"]
    Path("my_loss.py").write_text("POWER = 2\ndef loss(x): return x**POWER")
    module = importlib.import_module("my_loss")
    seen = [fingerprint(module.loss)]
    module.POWER = 3
    seen.append(fingerprint(module.loss))
    Path("my_loss.py").write_text("POWER = 3\ndef loss(x): return abs(x)**POWER")
    seen.append(fingerprint(module.loss))
    seen.append(fingerprint(importlib.reload(module).loss))
    assert len(set(seen)) == 4


def test_two_functions_on_one_line_differ():
    first, second = (lambda: 1, lambda: 2)
    assert fingerprint(first) != fingerprint(second)


def test_a_list_is_a_setting_unless_the_runs_filled_it():
    def holding(values):
        return lambda: values

    log, sizes = holding([]), holding([8])
    with noting_logs():
        before = [fingerprint(log), fingerprint(sizes)]
        log().append("trained")
        sizes().append(16)
    assert (fingerprint(log) == before[0], fingerprint(sizes) == before[1]) == (1, 0)


@pytest.mark.parametrize(("variable", "count"), [("WIDTH", 2), ("SLURM_JOB_ID", 1), ("OTHER", 1)])
def test_a_variable_that_the_code_names_counts_unless_it_is_the_jobs(monkeypatch, variable, count):
    def width():
        return os.environ.get("WIDTH"), os.environ.get("SLURM_JOB_ID")

    found = set()
    for value in "112":
        monkeypatch.setenv(variable, value)
        found.add(fingerprint(width))
    assert len(found) == count


def test_what_cannot_be_pickled_equals_nothing():
    stream = (n for n in range(3))
    (identifier := Identifier()).identify(stream)
    assert "generator" in identifier.problems[0]
    assert fingerprint(stream) != fingerprint(stream)
    assert fingerprint(threading.Lock()) == fingerprint(threading.Lock())


SCRIPT = """
import dataclasses, enum, functools, torch
from lightning_sdr.experiments.plan.identity import Identifier

class Kind(enum.Enum):
    WIDE = 1

MIXED = {("a", 1), ("b", 2), ("c", 3), Kind.WIDE, torch.nn.ReLU, torch.nn.GELU}

@dataclasses.dataclass
class Sizes:
    width: int = 8

@functools.cache
def points():
    return torch.ones(3) * 11

class Net(torch.nn.Linear):
    def __init__(self, sizes=Sizes()):
        super().__init__(sizes.width, Kind.WIDE.value)

    @torch.no_grad()
    def check(self, name):
        return name in {"a", "b", "c", "d"} | MIXED and points()

identifier = Identifier()
code, _ = identifier.identify(lambda layer=torch.nn.ReLU(), bias=torch.ones(2): Net())
print(code, identifier.problems)
"""


@pytest.mark.slow
def test_a_scripts_code_is_known_again_in_another_process_whatever_else_the_script_says():
    def printed(old="", new=""):
        Path("script.py").write_text(SCRIPT.replace(old, new))
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
        return subprocess.check_output([sys.executable, "script.py"], env=environment).split()[:2]

    first = printed()
    assert first[1] == b"[]"
    assert first == printed("class Kind", "SEEDS = 9\nclass Kind") != printed("11", "12")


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
    library.__spec__ = spec_from_file_location("library", library.__file__)
    monkeypatch.setitem(sys.modules, "library", library)
    found = set()
    for value in (1, 2):
        exec(f"def function(): return {value}", vars(library))
        found.add(fingerprint(library.function))
    assert len(found) == (1 if installed else 2)

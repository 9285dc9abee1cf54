from pathlib import Path

import pytest
import yaml

from lightning_sdr._errors import RefusalError
from lightning_sdr.recipes import build, resolve
from tests.helpers import needs

CLEAN = "# Réglages\nmodel:\n  init_args:\n    learning_rate: 0.001\nsdr:\n  sigma_init: 0.001\n"
LAUGHS = "k0: &k0 [0]\n" + "".join(f"k{n + 1}: &k{n + 1} [*k{n}, *k{n}]\n" for n in range(25))
SAVED = Path(__file__).parent / "fixtures" / "config-v1.yaml"


def resolve_file(content):
    Path("my settings.yml").write_bytes(content)
    return resolve(["--config", "quickstart", "--config", "my settings.yml"])


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r\n").encode(),
        CLEAN.replace("0.001", "1e-3").encode(),
        CLEAN.replace("0.001", "1E-3").encode(),
        (CLEAN + "trainer:\n  # max_epochs: 3\ndata:\n  init_args:\nweights_only:\n").encode(),
        b'{"model": {"learning_rate": 1e-3}, "sdr": {"sigma_init": 1e-3}}',
    ],
)
def test_a_config_reads_the_same_however_it_was_saved(content):
    config = resolve_file(content)
    assert config["model"]["init_args"]["learning_rate"] == config["sdr"]["sigma_init"] == 0.001
    assert config == resolve_file(CLEAN.encode())


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b"- sdr\n", "not a list"),
        (b"3\n", "`key: value` lines"),
        (b"sdr:\n\tbeta: 1\n", "not valid YAML at line 2"),
        (b"sdr:\n  beta: 1\n  beta: 2\n", "duplicate key beta"),
        ("trainer:\n  max_epochs:\xa03\n".encode(), r"got 'max_epochs:\xa03'"),
        (b"sdr: 0.1\n", "sdr in my settings.yml must hold `key: value` lines"),
        (b"sdr:\n  beta: ${oops\n", "bad value at sdr.beta"),
        (CLEAN.encode("cp1252"), "not UTF-8"),
        (b"format_version: 3\n", "format version 3"),
        (b"sdr: " + b"[" * 5000 + b"]" * 5000, "limit of 32 levels"),
        (b"a: &a [[[[[[[[[[[[[[[[[1]]]]]]]]]]]]]]]]]\nb: " + b"[" * 17 + b"*a" + b"]" * 17, "32"),
        (b"a: &a [*a]\n", "inside its own anchor"),
        (LAUGHS.encode(), "limit of 10,000 values"),
        (b"#" * 2**21, "limit of 1 MiB"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_broken_config_is_named_with_its_fault(content, message):
    with pytest.raises(RefusalError, match=r"my settings\.yml") as raised:
        resolve_file(content)
    assert message in str(raised.value)


@needs("lightning", "2.6")
def test_a_config_saved_by_the_first_release_still_builds():
    config = resolve(["--config", str(SAVED)])
    assert config["format_version"] == 2
    assert config["sdr"]["sigma_init"] == "half_xavier"
    assert config["sdr"]["max_ratio"] == 0.2
    run = build(config, logger=False)
    assert run.model.hparams["dropout"] == 0.5
    names = [type(callback).__name__ for callback in run.trainer.callbacks]
    assert names[:2] == ["StochasticDeltaRule", "EvolutionalDropoutCallback"]


@needs("lightning", "2.6")
def test_rules_in_a_first_format_config_are_found_where_they_are_now():
    saved = SAVED.with_name("config-v1-callbacks.yaml")
    assert "lightning_sdr.sdr.rules" in saved.read_text()
    config = resolve([f"--config={saved}"])
    assert config["weight_noise"]["rule"]["class_path"] == "lightning_sdr.RelativeNoise"
    paper, wrapped = build(config | {"weight_noise": None}, logger=False).trainer.callbacks[:2]
    assert (paper.rule.max_ratio, wrapped.rule.max_ratio, wrapped.rule.beta) == (0.2, 0.2, 0.2)


@needs("lightning", "2.6")
def test_a_config_of_the_second_format_builds_as_it_was_saved():
    saved = SAVED.with_name("config-v2.yaml")
    config, stored = resolve([f"--config={saved}"]), yaml.safe_load(saved.read_text())
    assert (config["sdr"], config["model"]) == (stored["sdr"], stored["model"])
    assert build(config, logger=False).trainer.callbacks[0].updates_per_epoch == 2


def test_a_config_without_a_version_means_todays_defaults():
    assert resolve_file(CLEAN.encode())["sdr"]["max_ratio"] == 0.2

"""Print the requirements of `make test-lowest`: each bound in pyproject.toml, pinned."""

import tomllib
from pathlib import Path

PROJECT = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text("utf-8"))[
    "project"
]
# torchao cannot be imported beside the lowest torch.
EXTRAS = ("slurm", "onnx", "transformers")
FOR_THE_TESTS = [
    "onnxruntime",
    "peft<0.14",  # Later ones need a newer transformers.
    "pyparsing<3.3",  # Later ones warn of the lowest matplotlib's calls.
    "pytest",
    "pytest-xdist",
    "schedulefree",
    "tensorboard",
    "timm",
]


def requirements():
    extras = [line for name in EXTRAS for line in PROJECT["optional-dependencies"][name]]
    pins = [line.replace(">=", "==") for line in PROJECT["dependencies"] + extras]
    other_spelling = [f"pytorch-{pin}" for pin in pins if pin.startswith("lightning=")]
    return pins + other_spelling + FOR_THE_TESTS


if __name__ == "__main__":
    print("\n".join(requirements()))

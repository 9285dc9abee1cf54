"""The options of `predict` and `export`, apart from them so that `--help` needs no torch."""

from argparse import ArgumentParser
from pathlib import Path

EXPORT_FORMATS = ("pt2", "onnx")


def predict_parser() -> ArgumentParser:
    parser = ArgumentParser(
        prog="lightning-sdr predict",
        usage="%(prog)s RUN IMAGES ... [--output FILE.csv]",
        description="Write each image's path, class and probability. RUN is the folder that fit "
        "made, or a checkpoint; IMAGES are files or folders. Without IMAGES, the outputs for the "
        "run's test set are saved as predictions.pt. The flags of fit work here too.",
        allow_abbrev=False,
        exit_on_error=False,
    )
    parser.add_argument("--output", type=Path, help="a new file (default: in a new run folder)")
    return parser


def export_parser() -> ArgumentParser:
    parser = ArgumentParser(
        prog="lightning-sdr export",
        usage="%(prog)s RUN [--output FILE.onnx | FILE.pt2] [--int8_activations true]",
        description="Save a model that turns uint8 images into class probabilities, and beside it "
        "a JSON file with the class names. RUN is the folder that fit made, or a checkpoint.",
        allow_abbrev=False,
        exit_on_error=False,
    )
    parser.add_argument("--output", type=Path, help="a new file (default: in a new run folder)")
    parser.add_argument(
        "--format",
        choices=EXPORT_FORMATS,
        help="pt2 is torch.export's (default: --output's, or pt2)",
    )
    parser.add_argument(
        "--int8_activations",
        type=str.lower,
        choices=("true", "false"),
        default="false",
        help="in ONNX, rounded linear layers multiply in integers: faster, and not exact",
    )
    return parser

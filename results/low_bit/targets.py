"""Each goal's figure and interval, from the stored scores: python -m results.low_bit.targets"""

import json
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from results.low_bit.study import EXACT, PLAIN, interval, print_row

TASKS = ("convnet", "minilm", "gpt")


def figures(task: str) -> Iterator[tuple[str, str]]:
    runs = json.loads(Path(__file__).with_name(f"{task}.json").read_text())
    plain, two, three, several, *qat = (
        {bits: np.array(values) for bits, values in runs[way]["test"].items()}
        if way in runs
        else {}
        for way in (
            PLAIN,
            *(f"Rounding({bits}, scale_gradient)" for bits in (2, 3, (2, 3, 4))),
            *(f"torchao's QAT, {bits} bits" for bits in (2, 3)),
        )
    )

    def share(gains: np.ndarray, whole: np.ndarray) -> str:
        # Of the seeds' mean, as one seed's whole may be near 0.
        return interval(gains / whole.mean(), ".0%")

    for bits, ours, theirs in zip("23", (two, three), qat, strict=True):
        damage = plain[bits] - plain[EXACT]
        yield f"Damage gone at {bits} bits", share(plain[bits] - ours[bits], damage)
        yield "That, minus QAT's", share(theirs[bits] - ours[bits], damage) if theirs else ""
    yield "Three widths, gain at 2", share(plain["2"] - several["2"], plain["2"] - two["2"])
    for bits in "34":
        gap = interval(several[bits] - plain[bits], "+.3f" if task == "gpt" else "+.1f")
        yield f"Three widths minus plain at {bits}", gap


if __name__ == "__main__":
    print_row(["Figure", *TASKS])
    for row in zip(*map(figures, TASKS), strict=True):
        print_row([row[0][0], *(cell for _, cell in row)])

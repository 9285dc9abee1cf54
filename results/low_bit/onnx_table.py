"""Our ONNX files against the runtime's own tools: python -m results.low_bit.onnx_table"""

import logging
import statistics

from benchmarks.harness import ratio
from results.low_bit.classifiers import Sst2, Trec
from results.low_bit.ledger import SEEDS, print_row, spread
from results.low_bit.onnx_study import OnnxStudy, our_row
from results.low_bit.resnet import ResNet

BATCHES = (1, 8)


def print_tables(study: OnnxStudy) -> None:
    ledger, times = study.ledger, [study.milliseconds(batch) for batch in BATCHES]
    sizes = {row: statistics.mean(ledger.column(row, "megabytes")) for row in study.rows()}
    print_row(type(study).__name__, "Megabytes", "Accuracy", *(f"Batch {b}, ms" for b in BATCHES))
    for row, size in sizes.items():
        medians = (f"{statistics.median(batch[row]):.2f}" for batch in times)
        print_row(row, f"{size:.2f}", spread(ledger.column(row, "accuracy"), 1), *medians)
    print_row("Ours", "Against", "Size", "Accuracy", *(f"Time, batch {b}" for b in BATCHES))
    for bits in study.widths:
        trained, afterwards = our_row(bits, True), our_row(bits, False)
        pairs = [(row, rival) for row in (afterwards, trained) for rival in study.rivals]
        for row, other in *pairs, (trained, afterwards):
            size, gap = sizes[row] / sizes[other], ledger.difference("accuracy", row, other)
            print_row(row, other, f"{size:.3f}×", gap, *(ratio(t[row], t[other]) for t in times))


if __name__ == "__main__":
    logging.disable(logging.INFO)  # The runtime's quantizers log every node.
    studies = Trec(), Sst2(), ResNet()
    for seed in SEEDS:
        for study in studies:
            study.test(seed)
    for study in studies:
        print_tables(study)

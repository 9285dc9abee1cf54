"""Which passes over the data a question needs of a run."""

from collections.abc import Iterator

from lightning_sdr.experiments.records import Condition, FinishedRun, Probe, Question, Split

VALIDATION = Probe("validation")


def best_weights(question: Question) -> str:
    return f"{question.mode} {question.metric}"


def conditions(
    question: Question, split: Split, has_batch_norm: bool
) -> Iterator[tuple[Condition, float | None, list[Probe]]]:
    """Yield each condition with its level, and the probes whose mean is its score."""
    yield "final", None, [Probe(split)]
    if question.early_stopping:
        yield "early_stopping", None, [Probe(split, best_weights(question))]
    if question.bits or question.weight_noise:
        yield "refreshed", None, [Probe(split, refreshed=has_batch_norm)]
    for bits in question.bits:
        probe = Probe(
            split, "last", has_batch_norm, bits, question.group_size, grid=question.rounding_grid
        )
        yield "bits", bits, [probe]
    for level in question.weight_noise:
        draws = range(question.noise_draws)
        noisy = [Probe(split, refreshed=has_batch_norm, noise=level, draw=n) for n in draws]
        yield "weight_noise", level, noisy


def splits(question: Question, finished: FinishedRun) -> list[Split]:
    """Return the splits that a run is scored on, with the one that decides first."""
    tested = finished.has_test and not question.validation_only
    validated = finished.diverged or bool(finished.history.validation_curve(question.metric))
    if not tested:
        return ["validation"]
    return ["test", "validation"] if validated and finished.has_validation else ["test"]


def all_probes(question: Question, finished: FinishedRun) -> list[Probe]:
    probes = (
        probe
        for split in splits(question, finished)
        for _, _, drawn in conditions(question, split, finished.has_batch_norm)
        for probe in drawn
    )
    return list(dict.fromkeys(probes))


def score_of(finished: FinishedRun, probe: Probe, metric: str) -> float | None:
    """Return None if the run diverged."""
    metrics = finished.metrics(probe)
    # An accuracy computed from outputs that overflowed is no score.
    return None if metrics is None or metrics.get("loss", 0) is None else metrics.get(metric)

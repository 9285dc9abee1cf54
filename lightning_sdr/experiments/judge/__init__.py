"""From a `Study` to `Results`: scores, intervals, verdicts and advice."""

"""From a `Study` to `Results`: scores under each condition, intervals, verdicts and advice."""

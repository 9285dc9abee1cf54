"""From the arms' outcomes to `Results`: scores, intervals, verdicts and advice."""

"""From what a user asks for to a `Plan`: the arms, their settings and seeds, and where to run."""

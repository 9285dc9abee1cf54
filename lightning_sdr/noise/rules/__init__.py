"""One file a rule: its mathematics and nothing else."""

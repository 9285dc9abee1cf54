"""The lines that train an arm without `compare`."""

import re
import shlex

import lightning_sdr
from lightning_sdr.experiments.plan.source import is_method_key
from lightning_sdr.experiments.run_spec import Arm


def usage(arm: Arm) -> str:
    """Return a command for our models, and Python for a user's own."""
    lines = ["# Set the rate of every dropout layer to 0."] if arm.run.dropout_off else []
    if arm.flags:
        return "\n".join([*lines, f"lightning-sdr fit {shlex.join(arm.flags)}"])
    for key, value in arm.changes.items():
        if key != "callbacks" and not is_method_key(key):
            lines.append(f"# Set {key} to {value!r}.")
    if callbacks := ", ".join(arm.run.calls):
        if names := sorted(set(re.findall(r"(\w+)\(", callbacks)) & set(dir(lightning_sdr))):
            lines.insert(0, f"from lightning_sdr import {', '.join(names)}")
        lines.append(f"callbacks = [{callbacks}]  # Add these to your Trainer's.")
    if arm.run.rounding_grids:
        lines.append("# After the fit, the model holds the rounded weights.")
    return "\n".join(lines)

"""Run the benchmarks and print their rows as a Markdown table."""

import argparse
import importlib
import logging
import pkgutil
import platform
import warnings

import torch

import benchmarks

PREFIX = "bench_"


def main() -> None:
    modules = [module.name for module in pkgutil.iter_modules(benchmarks.__path__)]
    known = [name.removeprefix(PREFIX) for name in modules if name.startswith(PREFIX)]
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(known)}; all by default")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(known):
        parser.error(f"no benchmark {', '.join(sorted(unknown))}; choose from {', '.join(known)}")

    device = torch.device(arguments.device)
    torch.set_num_threads(1)
    hardware = torch.cuda.get_device_name(device) if device.type == "cuda" else platform.machine()
    print(f"torch {torch.__version__}, {device.type} ({hardware}), one CPU thread\n")
    print("| What | Measured | Target |\n| --- | --- | --- |")
    for name in arguments.names or known:
        module = importlib.import_module(f"benchmarks.{PREFIX}{name}")
        # Lightning's remarks would land between the table's rows.
        for package in ("lightning.pytorch", "pytorch_lightning"):
            logging.getLogger(package).setLevel(logging.ERROR)
        warnings.filterwarnings("ignore", module="lightning")
        torch.manual_seed(0)
        for row in module.run(device):
            print(f"| {row.what} | {row.figure} | {row.target} |", flush=True)


if __name__ == "__main__":
    main()

"""`lightning-sdr configs`: the packaged configs, a line each."""

from argparse import ArgumentParser
from collections.abc import Sequence

from lightning_sdr.recipes.packaged import overlay_names, packaged_paths, recipe_names, summary


def main(argv: Sequence[str]) -> None:
    ArgumentParser(
        prog="lightning-sdr configs", description="List the packaged recipes and overlays."
    ).parse_args(argv)
    width = max(map(len, packaged_paths()))
    for title, names in (
        ("Recipes (alone, each trains with no noise):", recipe_names()),
        ("Overlays (give them after a recipe):", overlay_names()),
    ):
        print(title)
        for name in names:
            print(f"  {name:<{width}}  {summary(name)}")

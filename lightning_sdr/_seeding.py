"""Seeds derived from counters, so that a resumed run needs no saved generator state."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager

import torch


def run_seed() -> int:
    """Return the seed last given to `seed_everything` or `torch.manual_seed`, drawing nothing.

    In an unseeded run it differs between processes and restarts: broadcast it, and save it.
    """
    return torch.initial_seed()


def derive_seed(*parts: int | str) -> int:
    """Hash `parts` into a 63-bit seed that is the same on every platform and in every release."""
    digest = hashlib.blake2b("/".join(map(str, parts)).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1


def seed_global_generator(seed: int, device: torch.device) -> None:
    """Seed the global generators of the CPU and `device`."""
    # torch.manual_seed would reseed every device, and takes a stack trace for each idle backend.
    torch.default_generator.manual_seed(seed)
    if device.type != "cpu":
        state = torch.Generator(device).manual_seed(seed).get_state()
        torch.get_device_module(device).set_rng_state(state, device)


@contextmanager
def seeded_global_generator(seed: int, device: torch.device) -> Iterator[None]:
    """Seed the global generators of the CPU and `device`, and put their states back on exit."""
    cpu_state = torch.get_rng_state()
    backend = None if device.type == "cpu" else torch.get_device_module(device)
    device_state = backend.get_rng_state(device) if backend else None
    seed_global_generator(seed, device)
    try:
        yield
    finally:
        torch.set_rng_state(cpu_state)
        if backend:
            backend.set_rng_state(device_state, device)

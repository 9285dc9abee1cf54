"""Seeds derived from counters, so that a resumed run needs no saved generator state."""

import hashlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor

_NO_OWN_GENERATOR = ("cpu", "meta")


def run_seed() -> int:
    """Return the seed last given to `seed_everything` or `torch.manual_seed`, drawing nothing.

    In an unseeded run it differs between processes and restarts: broadcast it, and save it.
    """
    return torch.initial_seed()


def derive_seed(*parts: int | str) -> int:
    """Hash `parts` into a 63-bit seed that is the same on every platform and in every release."""
    digest = hashlib.blake2b("/".join(map(str, parts)).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1


def _state_access(
    device: torch.device, rnn_dropout: bool = False
) -> tuple[Callable[[], Tensor], Callable[[Tensor], object]]:
    """Return the functions that get and set the state of an accelerator's global generator."""
    backend = torch.get_device_module(device)
    if device.type != "cuda" or rnn_dropout:
        return (
            lambda: backend.get_rng_state(device),
            lambda state: backend.set_rng_state(state, device),
        )
    # Setting the global generator makes cuDNN rebuild its RNN dropout state and wait for the
    # device. This second generator shares the state, but not the flag that cuDNN watches.
    backend.init()
    index = backend.current_device() if device.index is None else device.index
    twin = backend.default_generators[index].graphsafe_get_state()
    return twin.get_state, twin.set_state


def generator_states(device: torch.device) -> list[bytes]:
    """Return what changes when the global generator of the CPU or `device` is used."""
    own = [] if device.type in _NO_OWN_GENERATOR else [_state_access(device)[0]()]
    return [state.numpy().tobytes() for state in (torch.get_rng_state(), *own)]


def seed_global_generator(seed: int, device: torch.device, *, rnn_dropout: bool = False) -> None:
    """Seed the global generators of the CPU and `device`.

    With `rnn_dropout`, also the dropout inside cuDNN's RNNs, which is too slow for every batch.
    """
    # torch.manual_seed would reseed every device, and takes a stack trace for each idle backend.
    torch.default_generator.manual_seed(seed)
    if device.type not in _NO_OWN_GENERATOR:
        _, set_state = _state_access(device, rnn_dropout)
        set_state(torch.Generator(device).manual_seed(seed).get_state())


@contextmanager
def seeded_global_generator(
    seed: int, device: torch.device, *, rnn_dropout: bool = False
) -> Iterator[None]:
    """Seed the global generators of the CPU and `device`, and put their states back on exit."""
    with ExitStack() as restore:
        restore.callback(torch.set_rng_state, torch.get_rng_state())
        if device.type not in _NO_OWN_GENERATOR:
            get_state, set_state = _state_access(device)
            restore.callback(set_state, get_state())
        seed_global_generator(seed, device, rnn_dropout=rnn_dropout)
        yield

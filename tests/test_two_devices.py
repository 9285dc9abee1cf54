"""DDP with every rule beside evolutional dropout: on two GPUs under NCCL, and on two CPUs."""

import pytest
import torch

from tests.helpers import run_two_processes
from tests.rules import RULES


@pytest.mark.parametrize(
    "accelerator",
    [pytest.param("cpu", marks=pytest.mark.slow), pytest.param("cuda", marks=pytest.mark.two_gpus)],
)
def test_ranks_share_their_weights_but_not_their_noise_and_resume(accelerator):
    first, second = run_two_processes("tests.two_devices", accelerator)
    assert set(first) == {*RULES, "sdr"}
    for name in first:
        (ours, resumed), (theirs, _) = first[name], second[name]
        for part in ("weights", "sigma"):
            torch.testing.assert_close(theirs[part], ours[part], rtol=0, atol=0)
            torch.testing.assert_close(resumed[part], ours[part])
        assert not ours["mask"].equal(theirs["mask"])
        assert ours["draw"].equal(theirs["draw"]) == (name in ("rounding", "quantizer")), name

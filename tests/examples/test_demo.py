from pathlib import Path

import pytest
from PIL import Image

from examples import demo


@pytest.mark.slow
def test_the_demo_ends_on_a_detected_gain_and_its_picture(capsys):
    done = demo.main()
    *_, advice, paths = capsys.readouterr().out.split("\n\n")
    assert advice.startswith("With 2-bit weights: Use rounding.")
    plain, trained_for_it = (demo.errors(done, arm) for arm in ("none", "rounding"))
    assert sum(plain[-1]) > 2 * sum(plain[0])
    assert sum(trained_for_it[-1]) < sum(plain[-1]) / 2
    with Image.open(Path(paths.rpartition("Picture: ")[2].strip())) as picture:
        assert (0, 0x72, 0xB2) in {colour for _, colour in picture.convert("RGB").getcolors(2**16)}

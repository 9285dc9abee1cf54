import pytest
import torch
from torch.nn import functional

from tests.data.stand_ins import write_image_folder
from tests.helpers import run_two_processes
from tests.models.two_processes import make_data, make_model


@pytest.mark.slow
def test_two_processes_share_out_the_data_score_it_exactly_and_resume(tmp_path):
    write_image_folder(tmp_path / "images", {"train": 21, "val": 5}, classes="abcdefg", size=12)
    ranks = run_two_processes("tests.models.two_processes")
    for name in ("digits", "streamed"):
        unbroken, resumed = zip(*(rank[name] for rank in ranks), strict=True)
        for whole, continued in zip(unbroken, resumed, strict=True):
            torch.testing.assert_close(continued["state"], whole["state"], rtol=0, atol=0)

        torch.manual_seed(0)
        data = make_data(name)
        data.setup("fit")
        one_process = torch.cat([labels for _, labels in data.train_dataloader()])
        interleaved = torch.stack([rank["labels"] for rank in unbroken], dim=1).flatten()
        assert interleaved.tolist() == [*one_process, one_process[0]]

        model = make_model(data).eval()
        model.load_state_dict(unbroken[0]["state"])
        images, labels = map(torch.cat, zip(*data.test_dataloader(), strict=True))
        logits = model(images).detach()
        expected = {
            "test/loss": functional.cross_entropy(logits, labels).item(),
            "test/accuracy": (logits.argmax(1) == labels).float().mean().item(),
        }
        assert [rank["metrics"] for rank in unbroken] == [pytest.approx(expected, rel=1e-5)] * 2
        predictions = torch.cat([rank["predictions"] for rank in unbroken])
        torch.testing.assert_close(predictions, logits.softmax(1))

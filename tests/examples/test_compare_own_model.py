from pathlib import Path

import pytest

from examples import compare_encoder
from examples.compare_own_model import main


@pytest.mark.slow
def test_the_example_gives_each_method_a_verdict_and_a_report():
    done = main(epochs=2, seeds=2)
    assert list(done.verdicts) == ["no-dropout", "evolutional-dropout", "sdr", "sdr-sustained"]
    # Predicting zero, as the untrained network nearly does, scores about 2.9.
    assert all(arm["mean"] < 1 for arm in done.results["measures"][0]["arms"].values())
    assert "Test mse" in (done.directory / "report.html").read_text(encoding="utf-8")


@pytest.mark.slow
# The arms rightly say that BERT's attention only reads its dropout's rate, and its pooler is idle.
@pytest.mark.filterwarnings("ignore:Evolutional dropout never ran", "ignore:.*pooler.*no gradient")
def test_a_users_encoder_goes_from_one_call_to_advice_and_their_folders_stay_as_they_were():
    from transformers import BertConfig, BertModel, BertTokenizer

    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "good", "bad", "film", "a"]
    sizes = {"hidden_size": 16, "intermediate_size": 32, "max_position_embeddings": 16}
    config = BertConfig(vocab_size=len(words), num_hidden_layers=1, num_attention_heads=2, **sizes)
    BertModel(config).save_pretrained("encoder")
    BertTokenizer({word: index for index, word in enumerate(words)}).save_pretrained("encoder")
    Path("reviews.csv").write_text("text,label\n" + "a good film,pos\na bad film,neg\n" * 20)
    Path("models").mkdir()
    Path("models/best.ckpt").write_bytes(b"a week of training")

    def users_files():
        paths = (path for path in Path().rglob("*") if path.parts[0] != "comparisons")
        return {path: path.is_file() and path.read_bytes() for path in paths}

    before = users_files()
    done = compare_encoder.main(["reviews.csv", "--encoder=encoder", "--epochs=1", "--seeds=2"])
    assert users_files() == before
    assert done.results["baseline"] == "as is"
    assert list(done.verdicts) == ["no-dropout", "evolutional-dropout", "sdr", "sdr-sustained"]
    assert done.results["arms"][4]["changes"]["sdr.sigma_init"] == 0
    page = (done.directory / "report.html").read_text(encoding="utf-8")
    for said in ("validation acc", "no test_step", "trained weights"):
        assert said in done.advice
        assert said in page.partition("<h2>")[0]

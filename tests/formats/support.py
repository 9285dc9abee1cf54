"""Tiny Hugging Face models, and what they should compute once rounded."""

import copy

import torch
import transformers as hf

from lightning_sdr import Rounding, round_weights

IDS = torch.randint(3, 96, (8, 6), generator=torch.Generator().manual_seed(0))
Q4_0 = Rounding(4, group_size=32, grid="signed")

_SIZES = {
    "vocab_size": 96,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "max_position_embeddings": 32,
    "initializer_range": 0.3,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}


def tiny(kind="llama", auto=hf.AutoModelForCausalLM, dtype=torch.float32, **options):
    torch.manual_seed(0)
    return auto.from_config(hf.AutoConfig.for_model(kind, **_SIZES | options), dtype=dtype).eval()


def rounded_copy(model, rule, **selection):
    model = copy.deepcopy(model).eval()
    round_weights(model, rule, **selection)
    return model


@torch.no_grad()
def output(model, inputs=IDS, **named):
    result = model.eval()(inputs, **named)
    return result if isinstance(result, torch.Tensor) else result[0]


def snapshot(model):
    return {name: tensor.clone() for name, tensor in model.state_dict().items()}


def assert_same(got, expected):
    torch.testing.assert_close(got, expected, rtol=0, atol=0)


def save_with_tokenizer(model, folder):
    """Write a folder that can stand for a model's name. Its tokens are single letters."""
    letters = ["<pad>", "<s>", "</s>", *map(chr, range(33, 125)), "Ġ"]
    vocabulary = {letter: number for number, letter in enumerate(letters)}
    hf.GPT2Tokenizer(
        vocabulary, [], pad_token="<pad>", bos_token="<s>", eos_token="</s>", unk_token="</s>"
    ).save_pretrained(folder)
    model.save_pretrained(folder)

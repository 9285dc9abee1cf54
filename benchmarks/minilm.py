"""A classifier of MiniLM-L6's size, with random weights: 22.7M, half of them embeddings."""

import torch
from torch import Tensor, nn
from transformers import BertConfig, BertForSequenceClassification

_CONFIG = BertConfig(
    hidden_size=384, num_hidden_layers=6, num_attention_heads=12, intermediate_size=1536
)


class MiniLm(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.bert = BertForSequenceClassification(_CONFIG)

    def forward(self, inputs: Tensor) -> Tensor:
        return self.bert(inputs).logits


def tokens(batch: int, length: int) -> Tensor:
    return torch.randint(1, _CONFIG.vocab_size, (batch, length))

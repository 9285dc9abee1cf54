"""A tiny BERT under the real Hugging Face Trainer."""

import torch
from transformers import BertConfig, BertForSequenceClassification, Trainer, TrainingArguments

from tests.helpers import snapshot

_IDS = torch.randint(1, 16, (24, 5), generator=torch.Generator().manual_seed(0))
ROWS = [{"input_ids": ids, "labels": int(ids[0]) % 2} for ids in _IDS]
WEIGHT = "bert.encoder.layer.0.intermediate.dense.weight"


def bert():
    torch.manual_seed(0)
    sizes = {"vocab_size": 16, "hidden_size": 8, "intermediate_size": 16, "initializer_range": 0.3}
    layout = {"num_hidden_layers": 1, "num_attention_heads": 1, "max_position_embeddings": 8}
    no_dropout = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
    return BertForSequenceClassification(BertConfig(**sizes, **layout, **no_dropout))


class Watching(Trainer):
    """Keeps the weights and inputs of every pass."""

    def compute_loss(self, model, inputs, *args, **kwargs):
        seen = self.draws if model.training else self.evaluated
        seen.append(snapshot(self.model.named_parameters()))
        self.inputs.append(dict(inputs))
        loss = super().compute_loss(model, inputs, *args, **kwargs)
        if model.training:  # Releases differ in whether they sum or average a window's losses.
            loss.register_hook(self.loss_weights.append)
        return loss


def make_trainer(*callbacks, model=None, rows=ROWS, kind=Watching, **options):
    defaults = {
        "output_dir": "out",
        "use_cpu": True,
        "optim": "sgd",
        "learning_rate": 0.1,
        "lr_scheduler_type": "constant",
        "per_device_train_batch_size": 4,
        "num_train_epochs": 2,
        "save_strategy": "no",
        "report_to": [],
        "disable_tqdm": True,
    }
    arguments = TrainingArguments(**defaults | options)
    trainer = kind(
        model or bert(),
        arguments,
        train_dataset=rows,
        eval_dataset=ROWS[:4],
        callbacks=[*callbacks],
    )
    trainer.draws, trainer.evaluated, trainer.inputs, trainer.loss_weights = [], [], [], []
    return trainer

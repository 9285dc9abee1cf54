"""Logistic regression by one-example SGD with dropout (Li, Gong and Yang, section 5.1)."""

from typing import Any, Literal, get_args

import torch
from lightning.pytorch import LightningModule
from torch import Tensor
from torch.nn import functional as F
from typing_extensions import override

from lightning_sdr._checks import check_choice, check_integer, check_number
from lightning_sdr._errors import RefusalError
from lightning_sdr._seeding import derive_seed, seeded_global_generator
from lightning_sdr.callbacks.internals import datamodule_of
from lightning_sdr.data.progress import SavedSeed
from lightning_sdr.dropout.layers import number_of_draws
from lightning_sdr.dropout.probabilities import data_probabilities
from lightning_sdr.dropout.sparse import as_coo, sparse_multinomial_mask
from lightning_sdr.models.arguments import MAX_WEIGHTS
from lightning_sdr.models.logistic_limits import check_trainer, checked_labels, step_size
from lightning_sdr.models.sparse_linear import SparseLinear

DropoutKind = Literal["standard", "uniform", "data-dependent"]
Iterate = Literal["averaged", "last"]

_SEED_KEY = "dropout_seed"


class LitLogisticRegression(LightningModule):
    """A batch is a matrix of rows, best sparse, and their labels, 0 or 1.

    Each row is its own SGD step with its own mask, so the batch size sets only the speed.
    From w = 0, a row x after dropout with label y adds η·(y − sigmoid(wᵀx))·x. Each epoch visits
    the rows in a new order, where the paper's analysis samples them independently.

    There is no intercept. The model runs on one CPU process with plain SGD, and refuses anything
    that could not take effect, such as the noise callbacks. `global_step` counts batches.

    Multinomial dropout multiplies feature i of d by mᵢ/(k·pᵢ). The counts m have
    k = d·(1 − `dropout`) trials, and pᵢ is 1/d or proportional to the feature's root mean square.

    Args:
        num_features: By default, the DataModule's `num_features`.
        learning_rate: The fixed step size.
        dropout: The dropout rate; 0 is no dropout.
        dropout_kind: Bernoulli masks, or multinomial ones with uniform or data-dependent
            probabilities.
        iterate: The weights that predict and give `val/accuracy` and its like. Both iterates'
            scores are logged too, as in `val/accuracy_last`.
    """

    probabilities: Tensor

    def __init__(
        self,
        *,
        num_features: int | None = None,
        learning_rate: float = 0.1,
        dropout: float = 0.0,
        dropout_kind: DropoutKind = "standard",
        iterate: Iterate = "averaged",
    ) -> None:
        super().__init__()
        self.learning_rate = check_number("learning_rate", learning_rate, 0, open_low=True)
        self.dropout = check_number("dropout", dropout, 0, 1)
        check_choice("dropout_kind", dropout_kind, get_args(DropoutKind))
        check_choice("iterate", iterate, get_args(Iterate))
        self.dropout_kind, self.iterate = dropout_kind, iterate
        self.save_hyperparameters()
        # A sweep may pass NumPy numbers, which a weights-only load refuses.
        self.hparams.update(learning_rate=self.learning_rate, dropout=self.dropout)
        self._seed = SavedSeed()
        if num_features is not None:
            num_features = check_integer("num_features", num_features, 1, MAX_WEIGHTS)
        self._allocate(num_features)

    def _allocate(self, num_features: int | None) -> None:
        self.num_features = self.hparams["num_features"] = num_features
        self.linear = SparseLinear(num_features or 0)
        self.register_buffer("probabilities", torch.zeros(num_features or 0))

    @property
    def weight(self) -> Tensor:
        """The chosen iterate, with one weight for each feature."""
        return self.linear.weights(self.iterate, slice(None))

    @override
    def setup(self, stage: str) -> None:
        check_trainer(self.trainer)
        if stage == "fit":
            self._seed.start_run(self.trainer)
        if self.num_features is None:
            found = getattr(datamodule_of(self.trainer), "num_features", None)
            if found is None:
                raise RefusalError("num_features must be given, as no DataModule here has one.")
            self._allocate(found)

    @override
    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        if (
            self.num_features is None
            and (saved := state_dict.get(f"{prefix}linear.weight")) is not None
        ):
            self._allocate(len(saved) or None)
        super()._load_from_state_dict(state_dict, prefix, *args)

    @override
    def configure_optimizers(self) -> torch.optim.Optimizer:
        # It gets no gradient, but it holds the step size, and `global_step` counts its steps.
        return torch.optim.SGD(self.parameters(), self.learning_rate)

    @override
    def on_train_start(self) -> None:
        # A resumed run keeps its checkpoint's, as its loader may begin inside an epoch.
        if self.dropout_kind == "data-dependent" and not self.probabilities.any():
            batches = (
                self._as_rows(features) for features, _ in self.trainer.train_dataloader or ()
            )
            self.probabilities.copy_(data_probabilities(batches, None))

    def _as_rows(self, features: Tensor) -> Tensor:
        if features.shape[1:] != (self.num_features,):
            raise RefusalError(
                f"The model has {self.num_features} features, but a batch has shape "
                f"{tuple(features.shape)}; use the data that it was made for."
            )
        return as_coo(features.to_sparse_coo())

    def _dropped_values(self, rows: Tensor) -> Tensor:
        values = rows.values().double()
        if self.dropout_kind == "standard" or self.dropout in (0, 1):
            return F.dropout(values, self.dropout)
        row, column = rows.indices()
        width = rows.shape[1]
        uniform = self.dropout_kind == "uniform"
        chances = torch.full_like(values, 1 / width) if uniform else self.probabilities[column]
        k = number_of_draws(self.dropout, None, width)
        return values * sparse_multinomial_mask(row, chances, k)

    @override
    def forward(self, features: Tensor) -> Tensor:
        """Return each row's log-odds of label 1."""
        logits: Tensor = self.linear(self._as_rows(features), self.iterate)
        return logits

    @override
    def training_step(self, batch: tuple[Tensor, Tensor], batch_idx: int) -> Tensor:
        rows, labels = self._as_rows(batch[0]), checked_labels(batch)
        seed = derive_seed(self._seed.value, "logistic dropout", int(self.linear.num_updates))
        with seeded_global_generator(seed, self.device):
            values = self._dropped_values(rows)
        logits = self.linear.learn(rows, values, labels, step_size(self.trainer))
        loss = F.binary_cross_entropy_with_logits(logits, labels)
        self.log("train/loss", loss, on_step=False, on_epoch=True, batch_size=len(rows))
        return loss

    @override
    def backward(self, loss: Tensor, *args: Any, **kwargs: Any) -> None:
        """Do nothing: `training_step` has taken the batch's steps."""

    def _score(self, stage: str, batch: tuple[Tensor, Tensor]) -> None:
        rows, labels = self._as_rows(batch[0]), checked_labels(batch)
        for iterate in get_args(Iterate):
            logits = self.linear(rows, iterate)
            scores = {
                "loss": F.binary_cross_entropy_with_logits(logits, labels),
                "accuracy": ((logits > 0) == labels).double().mean(),
            }
            for name, score in scores.items():
                self.log(f"{stage}/{name}_{iterate}", score, batch_size=len(rows))
                if iterate == self.iterate:
                    self.log(f"{stage}/{name}", score, prog_bar=True, batch_size=len(rows))

    @override
    def validation_step(self, batch: tuple[Tensor, Tensor], batch_idx: int) -> None:
        self._score("val", batch)

    @override
    def test_step(self, batch: tuple[Tensor, Tensor], batch_idx: int) -> None:
        self._score("test", batch)

    @override
    def predict_step(self, batch: Tensor | tuple[Tensor, Tensor], batch_idx: int) -> Tensor:
        """Return the probabilities of labels 0 and 1, a row for each example."""
        logits = self(batch if isinstance(batch, Tensor) else batch[0])
        return torch.stack([-logits, logits], dim=1).sigmoid()

    @override
    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint[_SEED_KEY] = self._seed.state_dict()

    @override
    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if _SEED_KEY in checkpoint:
            self._seed.load_state_dict(checkpoint[_SEED_KEY])

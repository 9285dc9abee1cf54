"""The training loop that every image model shares."""

import math
from collections.abc import Sequence
from numbers import Integral, Real
from typing import Any, ClassVar, Self

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.utilities import rank_zero_warn
from lightning.pytorch.utilities.types import OptimizerLRSchedulerConfig
from torch import Tensor, nn
from torch.nn import functional
from typing_extensions import override

from lightning_sdr._checks import check_number
from lightning_sdr._errors import RefusalError
from lightning_sdr._seeding import derive_seed, seeded_global_generator
from lightning_sdr.callbacks.internals import (
    batches_done,
    datamodule_of,
    only_on_the_class,
    trainer_of,
)
from lightning_sdr.callbacks.shipping import rounding_callbacks
from lightning_sdr.data.card import DataCard, find_card
from lightning_sdr.data.images import ImageDataModule
from lightning_sdr.data.progress import SavedSeed
from lightning_sdr.formats.floats import (
    awaits_rounding,
    exact_weights,
    round_as_trained,
    rounding_states,
)
from lightning_sdr.models.scores import Scores
from lightning_sdr.noise.exact import load_exact

_SEED_KEY = "dropout_seed"
# With the hyperparameters, it lets a checkpoint be used without its run's config.
CLASS_KEY = "model_class"


class ImageClassifier(LightningModule):
    """Trains `network` on the cross-entropy, by SGD with Nesterov's momentum.

    A model's signature has the arguments whose default it changes, and passes on the others.
    Its `nn.Dropout` layers exist at rate 0 too, and checkpoints hold the seed of their masks.

    Args:
        learning_rate_drops: Fractions of the run at which the learning rate is divided by 10.
            In a run of unknown length it never drops.
        momentum: The optimiser's momentum.
        weight_decay: Applies to every parameter.
        channels_last: Keep weights and images in channels-last layout, which is often faster.
        compile_network: Run `network` under `torch.compile`. No `state_dict` key changes.
    """

    _nesterov: ClassVar[bool] = True
    _top5: ClassVar[bool] = False
    # The arguments here that a subclass sets itself, and does not take.
    _fixed: ClassVar[tuple[str, ...]] = ()

    def __init__(
        self,
        network: nn.Module,
        *,
        num_classes: int,
        learning_rate: float = 0.1,
        learning_rate_drops: Sequence[float] = (0.5, 0.75),
        momentum: float = 0.9,
        weight_decay: float = 1e-4,
        channels_last: bool = False,
        compile_network: bool = False,
    ) -> None:
        super().__init__()
        self.save_hyperparameters(ignore=["network", *self._fixed])
        self.learning_rate = check_number("learning_rate", learning_rate, 0, open_low=True)
        self.learning_rate_drops = [
            check_number("each of learning_rate_drops", drop, 0, 1, open_low=True)
            for drop in learning_rate_drops
        ]
        self.momentum = check_number("momentum", momentum, 0, 1)
        self.weight_decay = check_number("weight_decay", weight_decay, 0)
        self.channels_last = channels_last
        self.compile_network = compile_network
        self.network = network
        if channels_last:
            self.network.to(memory_format=torch.channels_last)
        self.val_scores = Scores(num_classes, top5=self._top5)
        self.test_scores = Scores(num_classes, top5=self._top5)
        self._seed = SavedSeed()
        self._card: DataCard | None = None
        # The checkpoint whose weights are being loaded, if more is to be done with them.
        self._loading: dict[str, Any] | None = None

    @only_on_the_class
    @override
    def load_from_checkpoint(cls, *args: Any, rounded: bool = True, **kwargs: Any) -> Self:
        """Load as Lightning does. Weights trained with `Rounding` are those that were validated.

        Args:
            rounded: False gives the exact weights, to train on or to round to another width.
        """
        model = super().load_from_checkpoint(*args, **kwargs)
        if not rounded:
            load_exact(model, exact_weights(model._loading or {}))
            model._loading = None
        model._round_older_checkpoint()
        return model

    def _round_older_checkpoint(self) -> None:
        checkpoint, self._loading = self._loading, None
        if checkpoint and awaits_rounding(checkpoint):
            try:
                round_as_trained(self, checkpoint)
            except RefusalError as error:  # The user needs the model to round it.
                rank_zero_warn(str(error))

    on_validation_start = on_test_start = on_predict_start = _round_older_checkpoint

    @override
    def forward(self, images: Tensor) -> Tensor:
        """Return the logits."""
        if self.channels_last:
            images = images.contiguous(memory_format=torch.channels_last)
        logits: Tensor = self.network(images)
        return logits

    @override
    def setup(self, stage: str) -> None:
        if stage == "fit":
            self._seed.start_run(self.trainer)
        elif self._card and isinstance(data := datamodule_of(self.trainer), ImageDataModule):
            data.follow(self._card)  # `load_from_checkpoint` tells the DataModule nothing.
        # An earlier `validate` leaves inference-mode sums, which a fit could not add to.
        self.val_scores.reset()
        if self.compile_network:
            # In place, so no key changes; and only now, as a pickled module forgets it.
            self.network.compile()

    @override
    def on_train_start(self) -> None:
        self._card = None  # From here on the weights are this run's data's.

    @override
    def training_step(self, batch: Sequence[Tensor], batch_idx: int) -> Tensor:
        images, labels = batch
        seed = derive_seed(
            self._seed.value, "forward", self.global_rank, batches_done(self.trainer)
        )
        with seeded_global_generator(seed, self.device):
            loss = functional.cross_entropy(_widened(self(images)), labels)
        self.log("train/batch_loss", loss, prog_bar=True)
        self.log(
            "train/loss", loss, on_step=False, on_epoch=True, sync_dist=True, batch_size=len(labels)
        )
        return loss

    @override
    def validation_step(self, batch: Sequence[Tensor], batch_idx: int) -> None:
        self._score("val", self.val_scores, batch)

    @override
    def test_step(self, batch: Sequence[Tensor], batch_idx: int) -> None:
        self._score("test", self.test_scores, batch)

    def _score(self, split: str, scores: Scores, batch: Sequence[Tensor]) -> None:
        images, labels = batch
        scores.add(_widened(self(images)), labels)
        for name, metric in scores.metrics():
            self.log(f"{split}/{name}", metric, prog_bar=split == "val", batch_size=len(labels))

    @override
    def predict_step(self, batch: Tensor | Sequence[Tensor], batch_idx: int = 0) -> Tensor:
        """Return class probabilities, for images with or without labels."""
        return _widened(self(batch if isinstance(batch, Tensor) else batch[0])).softmax(dim=1)

    @override
    def configure_optimizers(self) -> OptimizerLRSchedulerConfig:
        optimizer = torch.optim.SGD(
            self.parameters(),
            lr=self.learning_rate,
            momentum=self.momentum,
            weight_decay=self.weight_decay,
            nesterov=self._nesterov and self.momentum > 0,
        )
        steps = self.trainer.estimated_stepping_batches
        # A run of unknown length (reported as inf or -1) has no fractions to drop at.
        fractions = self.learning_rate_drops if 0 < steps < math.inf else []
        drops = [max(1, round(fraction * steps)) for fraction in fractions]
        # Unlike MultiStepLR, this saves no milestones: a lengthened run gets its own.
        scheduler = torch.optim.lr_scheduler.LambdaLR(
            optimizer, lambda step: 0.1 ** sum(step >= drop for drop in drops)
        )
        return {
            "optimizer": optimizer,
            "lr_scheduler": {"scheduler": scheduler, "interval": "step"},
        }

    @override
    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint[_SEED_KEY] = self._seed.state_dict()
        checkpoint[CLASS_KEY] = f"{type(self).__module__}.{type(self).__qualname__}"
        saved = checkpoint.get(self.CHECKPOINT_HYPER_PARAMS_KEY, {})
        saved.update({name: _primitive(value) for name, value in saved.items()})

    @override
    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self._card = find_card(checkpoint)
        if _SEED_KEY in checkpoint:
            self._seed.load_state_dict(checkpoint[_SEED_KEY])
        # A fit goes on from the exact weights, and a callback rounds for itself.
        trainer = trainer_of(self)
        in_hand = trainer and (trainer.state.fn == "fit" or rounding_callbacks(trainer))
        parts = {key: checkpoint.get(key, {}) for key in ("callbacks", "state_dict")}
        self._loading = None if in_hand or not rounding_states(parts) else parts


def _widened(logits: Tensor) -> Tensor:
    return logits.to(torch.promote_types(logits.dtype, torch.float32))


def _primitive(value: object) -> object:
    """Strip the NumPy and OmegaConf types that a sweep passes and `weights_only` refuses."""
    if isinstance(value, bool):
        return value
    if isinstance(value, str):
        return str(value)
    if isinstance(value, Real):
        return int(value) if isinstance(value, Integral) else float(value)
    if isinstance(value, Sequence):
        return [_primitive(item) for item in value]
    return _primitive(value.tolist()) if hasattr(value, "tolist") else value

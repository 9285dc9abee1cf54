# Which layers the `pretrained` recipe should train, on 1,000 CIFAR-10 images. No test data is read.
compare:
  name: backbone
  configs:
    - pretrained
    - data.root: data/cifar10
      data.image_size: 128
      data.train_size: 1000
      data.val_fraction: 0.04
      trainer.precision: bf16-mixed
      trainer.check_val_every_n_epoch: 3
  seeds: 3
  validation_only: true
  keep_weights: false
  arms:
    last stage, 0.001: {model.frozen_share: 0.25, model.learning_rate: 0.001}
    last stage, 0.0006: {model.frozen_share: 0.25, model.learning_rate: 0.0006}
    last stage, 0.0003: {model.frozen_share: 0.25, model.learning_rate: 0.0003}
    all layers, 0.001: {model.frozen_share: 0, model.learning_rate: 0.001}
    all layers, 0.0006: {model.frozen_share: 0, model.learning_rate: 0.0006}
    all layers, 0.0003: {model.frozen_share: 0, model.learning_rate: 0.0003}

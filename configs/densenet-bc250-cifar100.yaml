# DenseNet-BC 250 on CIFAR-100 (SDR paper).
trainer:
  max_epochs: 100
model:
  class_path: lightning_sdr.models.LitDenseNet
  init_args:
    depth: 250
    bottleneck: true
    compression: 1.0
    growth_rate: 12
    learning_rate: 0.25
    learning_rate_drops: [0.5, 0.75]
    momentum: 0.9
    weight_decay: 0.0001
data:
  class_path: lightning_sdr.data.CIFAR100DataModule
  init_args:
    batch_size: 100
    augment: true
overlays:
  sdr:
    sdr: {anneal: exponential, sigma_init: half_xavier, max_ratio: null}
  sdr-reference:
    sdr: {beta: 0.03, zeta: 0.5, anneal: exponential, max_ratio: null}
  sdr-sustained: {}
  dropout:
    model: {init_args: {dropout: 0.2}}
  evolutional-dropout:
    model: {init_args: {dropout: 0.2}}
  image-folder: {}
  pretrained: {}
  fast: {}
compare:
  arms:
    none: []
    dropout: [dropout]
    sdr: [sdr]
    sdr-reference: [sdr-reference]

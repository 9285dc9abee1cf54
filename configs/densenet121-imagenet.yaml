# DenseNet-121 on ImageNet, streamed from folders (SDR paper); needs --data.root.
trainer:
  max_epochs: 90
model:
  class_path: lightning_sdr.models.LitDenseNet121
  init_args:
    learning_rate: 0.1
    momentum: 0.9
    weight_decay: 0.0001
data:
  class_path: lightning_sdr.data.ImageNetDataModule
  init_args:
    root: ???
    batch_size: 256 # On each process: divide it by the number of devices.
overlays:
  sdr:
    sdr: {sigma_init: half_xavier, max_ratio: null}
  sdr-reference:
    # The repository gives none for ImageNet; these are the paper's.
    sdr: {beta: 0.05, zeta: 0.7, max_ratio: null}
  sdr-sustained: {}
  dropout:
    model: {init_args: {dropout: 0.2}}
  evolutional-dropout:
    model: {init_args: {dropout: 0.2}}
  fast: {}
compare:
  arms:
    none: []
    dropout: [dropout]
    sdr: [sdr]
    sdr-reference: [sdr-reference]

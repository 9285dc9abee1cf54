# Fine-tune a pre-trained ResNet-18 on your images; needs --data.root and timm, but no recipe.
trainer:
  max_epochs: 3
  log_every_n_steps: 10
model:
  class_path: lightning_sdr.models.LitPretrained
  prior_init_args: keep # An earlier overlay's dropout and compiling stay.
  init_args:
    backbone: resnet18.a1_in1k
    frozen_share: 0.0
    learning_rate: 0.0006
    weight_decay: 0.01
    channels_last: true
data:
  class_path: lightning_sdr.data.ImageFolderDataModule
  prior_init_args: keep
  init_args:
    root: ???
    batch_size: 32
    augment: false # Black borders are unlike anything that the backbone has seen.
overlays:
  # The usual first sigma is sized for fresh weights, and would drown what these have learned.
  sdr:
    sdr: {sigma_init: 0.0, max_ratio: 0.2}
  sdr-reference:
    sdr: {sigma_init: 0.0, max_ratio: 0.2}
  sdr-sustained:
    sdr: {noise_ratio: 0.1, sigma_init: 0.0, max_ratio: 0.2}
  dropout:
    model: {init_args: {dropout: 0.5}}
  evolutional-dropout:
    model: {init_args: {dropout: 0.5}}
  image-folder: {}
  fast: {}

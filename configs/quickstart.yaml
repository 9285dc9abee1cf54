# A small network on scikit-learn's digits: seconds on a CPU, with nothing to download.
trainer:
  max_epochs: 20
  log_every_n_steps: 10
model:
  class_path: lightning_sdr.models.LitMLP
  init_args:
    hidden_sizes: [256, 256]
    learning_rate: 0.05
data:
  class_path: lightning_sdr.data.DigitsDataModule
  init_args:
    batch_size: 64
overlays:
  sdr: {}
  sdr-reference: {}
  sdr-sustained: {}
  dropout:
    model: {init_args: {dropout: 0.5}}
  evolutional-dropout:
    model: {init_args: {dropout: 0.5}}
  image-folder: {}
  pretrained: {}
  fast: {}

# Logistic regression by one-example SGD on LIBSVM's news20.binary.
seed_everything: 0
trainer:
  accelerator: cpu
  devices: 1
  max_epochs: 55  # about 800,000 one-example steps
  log_every_n_steps: 1
model:
  class_path: lightning_sdr.models.LitLogisticRegression
  init_args:
    learning_rate: 0.1
data:
  class_path: lightning_sdr.data.LibSVMDataModule
  init_args:
    dataset: news20
    root: data
overlays:
  dropout:
    model: {init_args: {dropout: 0.5, dropout_kind: standard}}
  uniform-dropout:
    model: {init_args: {dropout: 0.5, dropout_kind: uniform}}
  data-dependent-dropout:
    model: {init_args: {dropout: 0.5, dropout_kind: data-dependent}}
compare:
  arms:
    none: []
    dropout: [dropout]
    uniform-dropout: [uniform-dropout]
    data-dependent-dropout: [data-dependent-dropout]

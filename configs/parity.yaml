# Hanson's parity experiment: 4 bits, 4 hidden units, 2,000 full-batch steps.
seed_everything: 0
trainer:
  accelerator: cpu
  devices: 1
  max_epochs: 20
model:
  class_path: lightning_sdr.models.LitParityNet
  init_args:
    num_bits: ${data.init_args.num_bits}
    hidden_units: 4
    learning_rate: 1.1
    momentum: 0.87
    init_scale: 0.89
data:
  class_path: lightning_sdr.data.ParityDataModule
  init_args:
    num_bits: 4
    steps_per_epoch: 100
overlays:
  sdr:
    sdr: {every_n_steps: 1, anneal: constant, early_layer_factor: 1.0, beta: 0.04, zeta: 0.983, sigma_init: 0.16, max_ratio: null}
compare:
  arms:
    none: []
    sdr: [sdr]

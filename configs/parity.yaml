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
    learning_rate: 1.0
    momentum: 0.9
    init_scale: 1.0
data:
  class_path: lightning_sdr.data.ParityDataModule
  init_args:
    num_bits: 4
    steps_per_epoch: 100
overlays:
  sdr:
    sdr: {every_n_steps: 1, anneal: constant, early_layer_factor: 1.0, beta: 0.1, zeta: 0.99, sigma_init: 0.5}
compare:
  arms:
    none: []
    sdr: [sdr]

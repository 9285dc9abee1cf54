# A small convnet on 4,000 augmented CIFAR-10 images, with four ideas for noise that lasts.
compare:
  name: clean
  configs:
    - quickstart
    - image-folder
    - model: lightning_sdr.models.LitSmallConvNet
    - data.root: data/cifar10
      data.image_size: 16
      data.train_size: 4000
      data.val_fraction: 0.08
      data.batch_size: 100
      data.augment: true
      model.learning_rate: 0.1
      model.weight_decay: 0.001
      model.channels_last: true
      trainer.max_epochs: 80
      trainer.check_val_every_n_epoch: 20
      trainer.log_every_n_steps: 50
  seeds: 4
  arms:
    none:
      - grid: {model.weight_decay: [0.001, 0.003]}
    dropout:
      - dropout
      - grid: {model.dropout: [0.05, 0.1]}
    sdr:
      - sdr
      - grid: {model.weight_decay: [0.001, 0.003]}
    constant:
      - sdr-sustained
      - grid: {sdr.noise_ratio: [0.1, 0.2]}
    rising:
      - sdr-sustained
      - sdr.ramp_epochs: 60
      - grid: {sdr.noise_ratio: [0.15, 0.3]}
    gradient-shaped:
      - sdr
      - {sdr.every_n_steps: 1, sdr.anneal: constant, sdr.zeta: 0.99, sdr.early_layer_factor: 1.0}
      - grid: {sdr.beta: [0.01, 0.03]}
    rising-with-dropout:
      - dropout
      - sdr-sustained
      - {model.dropout: 0.05, sdr.ramp_epochs: 60}
      - grid: {sdr.noise_ratio: [0.15, 0.3]}

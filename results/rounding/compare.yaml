# A small convnet on 4,000 augmented CIFAR-10 images, scored with rounded and with noisy weights.
# The stored scores at 4 and 3 bits are on a symmetric grid; a new run scores on the signed one.
compare:
  name: rounding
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
  seeds: 5
  bits: [4, 3]
  weight_noise: [0.2, 0.4]
  arms:
    none:
      - grid: {model.weight_decay: [0.001, 0.003]}
    dropout:
      - dropout
      - grid: {model.dropout: [0.05, 0.1]}
    sdr:
      - sdr
      - {sdr.sigma_init: half_xavier, sdr.max_ratio: null}
      - grid: {model.weight_decay: [0.001, 0.003]}
    noise-ratio:
      - sdr-sustained
      - sdr.max_ratio: null
      - {sdr.noise_ratio: 0.3, sdr.ramp_epochs: 60}
      - grid: {model.weight_decay: [0.001, 0.003]}

# A small convnet on 2,000 CIFAR-10 images without augmentation, tuned for its loss.
compare:
  name: little-data
  configs:
    - quickstart
    - image-folder
    - model: lightning_sdr.models.LitSmallConvNet
    - data.root: data/cifar10
      data.image_size: 16
      data.train_size: 2000
      data.val_fraction: 0.04
      data.batch_size: 100
      model.learning_rate: 0.1
      model.channels_last: true
      trainer.max_epochs: 40
      trainer.check_val_every_n_epoch: 8
      trainer.log_every_n_steps: 50
  metric: loss
  seeds: 5
  arms:
    none:
      - grid: {model.weight_decay: [0.0005, 0.005, 0.02]}
    dropout:
      - dropout
      - grid: {model.dropout: [0.2, 0.4, 0.6]}
    sdr:
      - sdr
      - {sdr.sigma_init: half_xavier, sdr.max_ratio: null}
      - grid: {model.weight_decay: [0.0005, 0.005, 0.02]}
    noise-ratio:
      - sdr-sustained
      - sdr.max_ratio: null
      - grid: {sdr.noise_ratio: [0.3, 0.45, 0.6]}

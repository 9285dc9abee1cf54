# The accuracy of the settings that results/little-data chose.
compare:
  name: little-data-accuracy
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
  seeds: 5
  arms:
    none: [{model.weight_decay: 0.02}]
    dropout: [dropout, {model.dropout: 0.6}]
    sdr: [sdr, {model.weight_decay: 0.02}]
    noise-ratio: [sdr-sustained, {sdr.noise_ratio: 0.6}]

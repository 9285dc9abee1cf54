# The SDR paper's CIFAR-10 comparison, cut down to a CPU, with the control that it lacks.
# As in the paper, every arm has the same learning rate.
compare:
  name: densenet-cifar10
  configs:
    - densenet40-cifar10
    - image-folder
    - data.root: data/cifar10
      data.image_size: 16
      data.train_size: 3000
      data.val_fraction: 0.04
      model.depth: 10
      model.channels_last: true
      trainer.max_epochs: 16
      trainer.check_val_every_n_epoch: 2
  seeds: 3
  arms:
    none: []
    dropout: [dropout]
    sdr: [sdr]
    sdr-reference: [sdr-reference]
  titrate: [6]

# The dropout paper's BatchNorm comparison, on a fifth of CIFAR-10 for 8 epochs.
# As in the paper, every arm has the same learning rate.
compare:
  name: bn-comparison
  configs:
    - bn-comparison-cifar10
    - image-folder
    - data.root: data/cifar10
      data.train_size: 10000
      data.val_fraction: 0.02
      model.channels_last: true
      trainer.max_epochs: 8
  seeds: 3

# The dropout paper's BatchNorm comparison, on a fifth of CIFAR-10 for 8 epochs.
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
  grid: {model.learning_rate: [0.001, 0.005]}

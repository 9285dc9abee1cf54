# The dropout paper's BatchNorm comparison, on 6,000 CIFAR-10 images for 8 epochs.
# As in the paper, every arm has the same learning rate.
compare:
  name: bn-comparison
  configs:
    - bn-comparison-cifar10
    - image-folder
    - data.root: data/cifar10
      data.train_size: 6000
      data.val_fraction: 0.02
      model.classifier_decay_factor: 1
      model.channels_last: true
      trainer.max_epochs: 8
  seeds: 3

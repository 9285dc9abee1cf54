# The dropout paper's CIFAR-100 convnet, on 5,000 images at 16×16.
# From the paper's smaller initial weights it is still at chance after so few steps.
compare:
  name: convnet-cifar100
  configs:
    - convnet-cifar100
    - image-folder
    - data.root: data/cifar100
      data.image_size: 16
      data.train_size: 5000
      data.val_fraction: 0.02
      model.initial_std: 0.03
      model.learning_rate: 0.005
      model.channels_last: true
      trainer.max_epochs: 8
      trainer.check_val_every_n_epoch: 2
  seeds: 3

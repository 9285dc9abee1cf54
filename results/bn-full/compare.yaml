# The dropout paper's BatchNorm comparison on all of CIFAR-10, for 60 of Caffe's 140 epochs.
# As in the paper, every arm has the same learning rate.
compare:
  name: bn-full
  configs:
    - bn-comparison-cifar10
    - image-folder
    - data.root: data/cifar10
      data.val_fraction: 0.05
      model.channels_last: true
      trainer.precision: bf16-mixed
      trainer.max_epochs: 60
      trainer.check_val_every_n_epoch: 3
      trainer.callbacks: [{class_path: results.curves.TestErrorCurve}]
  seeds: 3

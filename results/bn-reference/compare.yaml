# The BatchNorm comparison's network with neither BatchNorm nor dropout, at Caffe's full length.
compare:
  name: bn-reference
  configs:
    - bn-comparison-cifar10
    - image-folder
    - data.root: data/cifar10
      data.val_fraction: 0.02
      model.channels_last: true
      trainer.precision: bf16-mixed
      trainer.check_val_every_n_epoch: 5
      trainer.callbacks: [{class_path: results.curves.TestErrorCurve}]
  arms: {none: []}
  seeds: 1

# The SDR paper's CIFAR-100 comparison, with the control that it lacks, at the recipe's one learning rate.
# The depth and the epochs let the slowest arm, dropout, end in 90 minutes of one CPU core in float32.
compare:
  name: densenet-full
  configs:
    - densenet40-cifar100
    - image-folder
    - data.root: data/cifar100
      data.val_fraction: 0.02
      model.depth: 13
      model.channels_last: true
      trainer.max_epochs: 20
      trainer.check_val_every_n_epoch: 2
      trainer.callbacks: [{class_path: results.curves.TestErrorCurve}]
  seeds: 3
  arms:
    none: []
    dropout: [dropout]
    sdr: [sdr]

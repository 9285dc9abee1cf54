# densenet-full's network and data, with the SDR settings that the authors' repository ran.
compare:
  name: densenet-reference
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
  seeds: 1
  arms:
    none: []
    sdr-reference: [sdr-reference]

# Whether bn-lasting may compare runs in float32 with runs in bfloat16: one seed of its control in each.
compare:
  name: bn-precision
  configs:
    - bn-comparison-cifar10
    - image-folder
    - data.root: data/cifar10
      data.val_fraction: 0.05
      model.channels_last: true
      trainer.max_epochs: 60
      trainer.check_val_every_n_epoch: 3
      trainer.callbacks: [{class_path: results.curves.TestErrorCurve}]
  seeds: 1
  arms:
    bfloat16: [{trainer.precision: bf16-mixed}]
    float32: []

# Lasting noise that rises over the whole run, against bn-full's control and its best arm.
# Those two share bn-full's runs, which are in bfloat16.
compare:
  name: bn-lasting
  configs:
    - bn-comparison-cifar10
    - image-folder
    - data.root: data/cifar10
      data.val_fraction: 0.05
      model.channels_last: true
      trainer.max_epochs: 60
      trainer.check_val_every_n_epoch: 3
      trainer.callbacks: [{class_path: results.curves.TestErrorCurve}]
  seeds: 3
  arms:
    none:
      - trainer.precision: bf16-mixed
    batch-norm:
      - trainer.precision: bf16-mixed
        model.batch_norm: true
        model.classifier_decay_factor: 1
    rising:
      - sdr-sustained
      - sdr.ramp_epochs: 60
        sdr.max_ratio: null
        sdr.noise_ratio: 0.1  # chosen by bn-lasting-tuning

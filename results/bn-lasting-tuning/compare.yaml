# Chooses the ratio for bn-lasting on one seed's validation score.
compare:
  name: bn-lasting-tuning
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
    rising:
      - sdr-sustained
      - sdr.ramp_epochs: 60
        sdr.max_ratio: null
      - grid: {sdr.noise_ratio: [0.05, 0.1, 0.2]}

# The dropout paper's MNIST convnet for its 8,000 steps, with its grid of learning rates.
compare:
  name: convnet-mnist
  configs:
    - convnet-mnist
    - image-folder
    - data.root: data/mnist
      data.val_fraction: 0.08
      model.channels_last: true
      trainer.precision: bf16-mixed
      trainer.max_epochs: -1
      trainer.max_steps: 8000
      trainer.val_check_interval: 500
      trainer.check_val_every_n_epoch: null
      trainer.callbacks: [{class_path: results.curves.TestErrorCurve}]
  seeds: 3
  grid: {model.learning_rate: [0.001, 0.005, 0.01, 0.1]}

# The dropout paper's MNIST convnet, on a tenth of Fashion-MNIST.
compare:
  name: convnet-fashion
  configs:
    - convnet-mnist
    - data:
        class_path: lightning_sdr.data.FashionMNISTDataModule
        init_args: {batch_size: 128, normalization: mean_image, train_size: 6000, val_fraction: 0.03}
    - {model.channels_last: true, trainer.max_epochs: 8}
  seeds: 3
  grid: {model.learning_rate: [0.001, 0.005]}

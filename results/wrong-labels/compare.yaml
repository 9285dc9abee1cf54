# An MLP on 5,000 Fashion-MNIST images, 30% of them with wrong labels. Needs ivon-opt.
compare:
  name: wrong-labels
  configs:
    - quickstart
    - data:
        class_path: lightning_sdr.data.FashionMNISTDataModule
        init_args: {batch_size: 100, image_size: 14, train_size: 5000, val_fraction: 0.05, label_noise: 0.3}
    - {trainer.max_epochs: 60, trainer.check_val_every_n_epoch: 2, trainer.log_every_n_steps: 50}
  seeds: 5
  early_stopping: true
  arms:
    none:
      - grid: {model.weight_decay: [0.0005, 0.005, 0.015, 0.04]}
    dropout:
      - dropout
      - grid: {model.weight_decay: [0.0005, 0.005], model.dropout: [0.3, 0.6]}
    sdr:
      - sdr
      - {sdr.sigma_init: half_xavier, sdr.max_ratio: null}
      - grid: {model.weight_decay: [0.005, 0.015], sdr.zeta: [0.7, 0.999]}
    noise-ratio:
      - sdr-sustained
      - sdr.max_ratio: null
      - grid: {model.weight_decay: [0.0005, 0.005], sdr.noise_ratio: [0.7, 1.0]}
    ivon:
      - model: benchmarks.ivon_mlp.IvonMLP
      - grid: {model.learning_rate: [0.03, 0.1], model.sample_size: [1000, 5000]}

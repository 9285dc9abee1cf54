# A pre-trained ResNet-18 on 2,000 CIFAR-10 images. Needs huggingface-hub and safetensors.
compare:
  name: fine-tune
  configs:
    - model: examples.fine_tune.FineTuner
      data:
        class_path: lightning_sdr.data.ImageFolderDataModule
        init_args:
          root: data/cifar10
          train_size: 2000
          val_fraction: 0.04
          normalization: imagenet
          augment: true
      trainer.max_epochs: 6
      trainer.check_val_every_n_epoch: 6
  seeds: 3
  arms:
    none: []
    dropout: [{model.dropout: 0.3}]
    sdr: [sdr, {sdr.sigma_init: half_xavier, sdr.max_ratio: null}]
    noise-ratio: [sdr-sustained, {sdr.noise_ratio: 0.1, sdr.sigma_init: 0.0, sdr.max_ratio: null}]
  grid: {model.learning_rate: [0.0005, 0.0015]}

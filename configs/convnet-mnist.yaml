# A reconstruction of the dropout paper's convnet for MNIST.
trainer:
  max_epochs: 17 # About 8,000 steps on the whole training set.
model:
  class_path: lightning_sdr.models.LitConvNet
  init_args:
    variant: mnist
    learning_rate: 0.001
    momentum: 0.9
data:
  class_path: lightning_sdr.data.MNISTDataModule
  init_args:
    batch_size: 128
    normalization: mean_image
overlays:
  sdr:
    sdr: {sigma_init: half_xavier, max_ratio: null}
  sdr-reference:
    sdr: {max_ratio: null}
  sdr-sustained: {}
  dropout:
    model: {init_args: {dropout: 0.5}}
  evolutional-dropout:
    model: {init_args: {dropout: 0.5}}
    evolutional_dropout: {sampler: multinomial}
  image-folder:
    data: {init_args: {in_channels: 1, image_size: 28}}
  fast: {}
compare:
  arms:
    none: []
    dropout: [dropout]
    evolutional-dropout: [evolutional-dropout]

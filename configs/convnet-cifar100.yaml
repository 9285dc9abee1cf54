# A reconstruction of the dropout paper's convnet for CIFAR-100.
# With the paper's initial weights, the loss barely moves for the first 1,800 steps.
trainer:
  max_epochs: 307 # About 120,000 steps on the whole training set.
model:
  class_path: lightning_sdr.models.LitConvNet
  init_args:
    variant: cifar100
    learning_rate: 0.01 # Of the paper's grid. At 0.001 it is still at chance after 5,000 steps.
    momentum: 0.9
data:
  class_path: lightning_sdr.data.CIFAR100DataModule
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
  image-folder: {}
  pretrained: {}
  fast: {}
compare:
  arms:
    none: []
    dropout: [dropout]
    evolutional-dropout: [evolutional-dropout]

# Caffe's CIFAR-10 network, for BatchNorm against evolutional dropout (dropout paper).
trainer:
  max_epochs: 140 # 70,000 steps on the whole training set.
model:
  class_path: lightning_sdr.models.LitBNComparisonNet
  init_args:
    batch_norm: false
    learning_rate: 0.001
    momentum: 0.9
    weight_decay: 0.004
    classifier_decay_factor: null # 250 as in Caffe's cifar10_full, and 1 with BatchNorm.
data:
  class_path: lightning_sdr.data.CIFAR10DataModule
  init_args:
    batch_size: 100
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
    batch-norm: [{model.batch_norm: true}]
    batch-norm-dropout: [dropout, {model.batch_norm: true}]
    evolutional-dropout: [evolutional-dropout]

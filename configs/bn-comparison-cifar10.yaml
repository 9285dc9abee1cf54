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
    classifier_decay_factor: 250 # As in Caffe's cifar10_full.
data:
  class_path: lightning_sdr.data.CIFAR10DataModule
  init_args:
    batch_size: 100
    normalization: mean_image
overlays:
  sdr: {}
  sdr-reference: {}
  sdr-sustained: {}
  dropout:
    model: {init_args: {dropout: 0.5}}
  evolutional-dropout:
    model: {init_args: {dropout: 0.5}}
  image-folder: {}
  pretrained: {}
  fast: {}
compare:
  arms:
    none: []
    # BatchNorm fixes the features' size, so they cannot make up for a shrunken last layer.
    batch-norm: [{model.batch_norm: true, model.classifier_decay_factor: 1}]
    batch-norm-dropout: [dropout, {model.batch_norm: true, model.classifier_decay_factor: 1}]
    evolutional-dropout: [evolutional-dropout]

# The SDR paper's tables 1 and 2 for DenseNet-40 on CIFAR-10, with the control that they lack.
compare:
  configs: [densenet40-cifar10]
  seeds: 3
  arms:
    none: []
    dropout: [dropout]
    sdr: [sdr]

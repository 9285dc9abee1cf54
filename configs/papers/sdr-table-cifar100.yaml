# The SDR paper's tables 1 and 2 for DenseNet-40 on CIFAR-100, with the control that they lack.
compare:
  configs: [densenet40-cifar100]
  seeds: 3
  arms:
    none: []
    dropout: [dropout]
    sdr: [sdr]

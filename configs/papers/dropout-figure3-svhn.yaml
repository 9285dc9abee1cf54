# The dropout paper's figure 3 on SVHN, each arm at the best of the paper's learning rates.
compare:
  configs: [convnet-svhn]
  seeds: 3
  grid: {model.learning_rate: [0.001, 0.005, 0.01, 0.1]}

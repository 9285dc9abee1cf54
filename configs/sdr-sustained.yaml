# Weight noise that keeps its size relative to the weights, instead of draining away.
sdr:
  noise_ratio: 0.3

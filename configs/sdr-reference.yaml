# The stochastic delta rule, with the settings that its authors' repository ran.
sdr:
  beta: 0.1
  zeta: 0.7
  updates_per_epoch: 2
  anneal: power
  sigma_init: reference
  max_ratio: 0.2

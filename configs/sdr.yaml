# The stochastic delta rule, as its paper is written.
sdr:
  beta: 0.05
  zeta: 0.7
  updates_per_epoch: 2
  anneal: hyperbolic
  sigma_init: half_xavier

# The stochastic delta rule, at the callback's defaults or as a paper's recipe prints it.
sdr:
  beta: 0.05
  zeta: 0.7
  anneal: hyperbolic
  sigma_init: reference
  max_ratio: 0.2

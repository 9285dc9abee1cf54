# Train at weights rounded to 4 bits, which predict and export then use.
weight_noise:
  rule:
    class_path: lightning_sdr.Rounding
    prior_init_args: discard
    init_args:
      bits: 4
      grid: signed

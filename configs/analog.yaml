# Train under the weight noise of analog hardware: 3% of each channel's largest weight.
weight_noise:
  rule:
    class_path: lightning_sdr.AnalogNoise
    prior_init_args: discard
    init_args:
      ratio: 0.03

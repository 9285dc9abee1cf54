"""When things happen in a Trainer. The mathematics is in `sdr` and `dropout`."""

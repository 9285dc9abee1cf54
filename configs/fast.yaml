# bf16 mixed precision, channels-last tensors and a compiled network.
trainer:
  precision: bf16-mixed
model:
  init_args:
    channels_last: true
    compile_network: true

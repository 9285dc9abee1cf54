# Evolutional dropout in place of the model's dropout layers.
evolutional_dropout: {}

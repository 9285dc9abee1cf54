# Multinomial dropout with probabilities from the training set, for the logistic recipes.
# Each recipe sets its own model's arguments, under `overlays: {data-dependent-dropout: ...}`.

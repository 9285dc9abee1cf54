# Multinomial dropout with equal probabilities, for the logistic recipes.
# Each recipe sets its own model's arguments, under `overlays: {uniform-dropout: ...}`.

# Standard dropout, at the recipe's rate.
# Each recipe sets its own model's arguments, under `overlays: {dropout: ...}`.

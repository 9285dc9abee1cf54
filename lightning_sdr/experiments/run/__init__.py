"""From a `Plan` to each arm's `Outcome`: training, scoring, the store and executors."""

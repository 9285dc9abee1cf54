"""From a `Plan` to a `Study` of finished runs: training, scoring, the store and executors."""

"""Carrying a `Plan` out, as a `Study`: training, scoring, the store and executors."""

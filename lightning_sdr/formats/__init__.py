"""Rounded weights, as other libraries store them."""

"""Learns the user's own device. `runner` and `contests` need pandas and LightGBM; the rest is light."""

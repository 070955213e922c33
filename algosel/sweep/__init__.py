"""Measures candidates into a dataset. Every worker imports this, so it must not bring in pandas."""

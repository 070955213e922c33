"""Convolution with an open choice of algorithm."""

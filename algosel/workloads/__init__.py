"""Problems from files, from parameter grids and from the sampler."""

from algosel.workloads.files import load, read_pasted
from algosel.workloads.layer import Layer, LayerKey, layer_key, layer_keys

__all__ = ["Layer", "LayerKey", "layer_key", "layer_keys", "load", "read_pasted"]

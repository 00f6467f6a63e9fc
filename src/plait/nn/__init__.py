"""Layers, activations and losses, all made of public ops."""

from plait.nn.activations import gelu, log_softmax, relu, softmax
from plait.nn.attention import attention
from plait.nn.layers import Embedding, LayerNorm, Linear
from plait.nn.losses import cross_entropy
from plait.nn.module import Module
from plait.nn.normalization import layer_norm

__all__ = [
    "Embedding",
    "LayerNorm",
    "Linear",
    "Module",
    "attention",
    "cross_entropy",
    "gelu",
    "layer_norm",
    "log_softmax",
    "relu",
    "softmax",
]

"""Layers, activations and losses, all made of public ops."""

from plait.array.elementwise import sigmoid, tanh
from plait.nn import init
from plait.nn.activations import elu, gelu, leaky_relu, log_sigmoid, log_softmax, relu, silu, softmax, softplus
from plait.nn.attention import attention
from plait.nn.convolution import conv1d, conv2d
from plait.nn.dropout import Dropout, dropout
from plait.nn.layers import Conv1d, Conv2d, Embedding, Linear, embedding, linear
from plait.nn.losses import binary_cross_entropy, cross_entropy, huber_loss, l1_loss, mse_loss, one_hot
from plait.nn.module import Module, Sequential
from plait.nn.normalization import BatchNorm, LayerNorm, RMSNorm, batch_norm, layer_norm, rms_norm
from plait.nn.pooling import avg_pool1d, avg_pool2d, max_pool1d, max_pool2d
from plait.nn.recurrent import GRUCell, LSTMCell, gru, gru_cell, lstm, lstm_cell
from plait.nn.windows import sliding_windows

__all__ = [
    "BatchNorm",
    "Conv1d",
    "Conv2d",
    "Dropout",
    "Embedding",
    "GRUCell",
    "LSTMCell",
    "LayerNorm",
    "Linear",
    "Module",
    "RMSNorm",
    "Sequential",
    "attention",
    "avg_pool1d",
    "avg_pool2d",
    "batch_norm",
    "binary_cross_entropy",
    "conv1d",
    "conv2d",
    "cross_entropy",
    "dropout",
    "elu",
    "embedding",
    "gelu",
    "gru",
    "gru_cell",
    "huber_loss",
    "init",
    "l1_loss",
    "layer_norm",
    "leaky_relu",
    "linear",
    "log_sigmoid",
    "log_softmax",
    "lstm",
    "lstm_cell",
    "max_pool1d",
    "max_pool2d",
    "mse_loss",
    "one_hot",
    "relu",
    "rms_norm",
    "sigmoid",
    "silu",
    "sliding_windows",
    "softmax",
    "softplus",
    "tanh",
]

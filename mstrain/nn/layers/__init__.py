"""The layers, a file a family."""

# ruff: noqa: F403
from mstrain.nn.layers.activations import *
from mstrain.nn.layers.attention import *
from mstrain.nn.layers.basic import *
from mstrain.nn.layers.containers import *
from mstrain.nn.layers.convolution import *
from mstrain.nn.layers.dense import *
from mstrain.nn.layers.embedding import *
from mstrain.nn.layers.functions import *
from mstrain.nn.layers.gradient import *
from mstrain.nn.layers.joins import *
from mstrain.nn.layers.normalization import *
from mstrain.nn.layers.pooling import *
from mstrain.nn.layers.recurrent import *
from mstrain.nn.layers.resizing import *

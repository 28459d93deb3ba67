"""Ready networks, under the names that configs use. Each returns logits.

>>> from mstrain import ops
>>> resnet20(num_classes=4)(ops.ones((2, 3, 8, 8))).shape
(2, 4)
"""

from mstrain.models.forecast import Forecast
from mstrain.models.lenet import LeNet5
from mstrain.models.mobilenet import MobileNetV2
from mstrain.models.perceptron import MLP
from mstrain.models.published.network import Pretrained
from mstrain.models.resnet import ResNet18, ResNet20, ResNet50
from mstrain.models.tabular import Tabular
from mstrain.models.transformer import GPT
from mstrain.models.unet import UNet

forecast = Forecast
gpt = GPT
lenet5 = LeNet5
mlp = MLP
mobilenet_v2 = MobileNetV2
pretrained = Pretrained
resnet18 = ResNet18
resnet20 = ResNet20
resnet50 = ResNet50
tabular = Tabular
unet = UNet

__all__ = [
    "forecast",
    "gpt",
    "lenet5",
    "mlp",
    "mobilenet_v2",
    "pretrained",
    "resnet18",
    "resnet20",
    "resnet50",
    "tabular",
    "unet",
]

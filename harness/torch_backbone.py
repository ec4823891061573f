"""The backbones of the shearlite family in plain PyTorch."""

from collections import OrderedDict
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from coshkeras.filters.compact_shearlets import compute_stem_filters
from coshkeras.zoo.models.shearlite_family import MAX_STRIDES, STEM_EPSILON, iterate_convolutions

_RELU6_MAX = 6


class SameConv2d(nn.Conv2d):
    """A 3x3 convolution with Keras's padding "same", which is asymmetric for some sizes."""

    def forward(self, x: Tensor) -> Tensor:
        if self.stride[0] == 1 or all(side % 2 for side in x.shape[2:]):
            return super().forward(x)
        x = functional.pad(x, (x.shape[3] % 2, 1, x.shape[2] % 2, 1))
        return functional.conv2d(x, self.weight, stride=self.stride, groups=self.groups)


class Backbone(nn.Module):
    """Maps (image, row, column, 3) values from 0 to 255 to (image, channel, row, column) maps.

    Its layers have the names of those in the Keras model.
    """

    def __init__(self, model: str) -> None:
        super().__init__()
        for strides in range(1, MAX_STRIDES + 1):
            kernel, bias = (
                torch.tensor(_RELU6_MAX * array).float()
                for array in compute_stem_filters(3, strides)
            )
            self.register_buffer(f"kernel{strides}", kernel.permute(3, 2, 0, 1) / 255)
        self.register_buffer("bias", bias)
        channels = len(bias)
        layers: dict[str, Any] = {"norm": nn.BatchNorm2d(channels, STEM_EPSILON, affine=False)}
        for name, filters, size, strides, _ in iterate_convolutions(model):
            layers[name] = (
                nn.Conv2d(channels, filters, size, strides, bias=False)
                if filters
                else SameConv2d(channels, channels, size, strides, 1, groups=channels, bias=False)
            )
            channels = filters or channels
            layers |= {f"{name}_norm": nn.BatchNorm2d(channels), f"{name}_relu": nn.ReLU(True)}
        self.layers, self.channels = nn.Sequential(OrderedDict(layers)), channels
        self.to(memory_format=torch.channels_last)

    def forward(self, images: Tensor, strides: int = MAX_STRIDES) -> Tensor:
        kernel = self.get_buffer(f"kernel{strides}")
        x = functional.conv2d(images.permute(0, 3, 1, 2).float(), kernel, self.bias, strides)
        return self.layers(x.clamp_(0, _RELU6_MAX))

    def copy_weights_to(self, model: Any) -> None:
        """Set the weights of the corresponding layers of a Keras model."""
        for name, layer in self.layers.named_children():
            weights = [x for x in layer.state_dict().values() if x.is_floating_point()]
            if isinstance(layer, nn.Conv2d):
                axes = (2, 3, 0, 1) if layer.groups > 1 else (2, 3, 1, 0)
                weights = [weights[0].permute(axes)]
            model.get_layer(name).set_weights([x.cpu().numpy() for x in weights])

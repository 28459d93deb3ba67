"""A class for each pixel."""

from mstrain.core import register
from mstrain.data.preprocessing import Preprocessing
from mstrain.errors import UsageError
from mstrain.tasks.classification import Classification


@register("segmentation")
class Segmentation(Classification):
    """A class for each pixel. The network gives (classes, height, width) logits."""

    metrics = "accuracy", "iou", "dice"
    usual_axis = 1
    predicts_masks = True

    def __init__(self, data: Preprocessing) -> None:
        super().__init__(data)
        if len(self.target.shape) != 2:
            raise UsageError(
                f"it needs a mask of (height, width) for each image, but a label has the shape"
                f" {self.target.shape}; give an `image_folder` its `masks`"
            )

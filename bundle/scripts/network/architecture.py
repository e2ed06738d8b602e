"""The networks that the setting `model` can name."""

from monai.networks.nets.segresnet_ds import SegResNetDS2
from monai.networks.nets.vista3d import VISTA3D, ClassMappingClassify, PointMappingSAM, vista3d132

from ..common.errors import InputError


def build_network(name: str) -> VISTA3D:
    """A network with random weights: `vista3d_segresnet_d`, the published one, or `vista3d_demo`, a small copy."""
    if name == "vista3d_segresnet_d":
        network: VISTA3D = vista3d132()
        return network
    if name == "vista3d_demo":
        return VISTA3D(
            image_encoder=SegResNetDS2(
                in_channels=1, blocks_down=(1, 2, 2), norm="instance", out_channels=8, init_filters=8, dsdepth=1
            ),
            class_head=ClassMappingClassify(n_classes=512, feature_size=8, use_mlp=True),
            point_head=PointMappingSAM(feature_size=8, n_classes=512, last_supported=132),
        )
    raise InputError(f"There is no model {name!r}. Use vista3d_segresnet_d.")

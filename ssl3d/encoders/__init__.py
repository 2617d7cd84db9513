"""Networks from a cloud to features, and the decoder that brings any of them back to the points."""

from ssl3d.core.registry import Registry
from ssl3d.encoders.base import Encoder, EncoderSettings, Encoding, Level
from ssl3d.encoders.channels import XYZ, Channels
from ssl3d.encoders.decoder import PointDecoder
from ssl3d.encoders.dgcnn import DgcnnSettings
from ssl3d.encoders.pointmlp import PointMlpSettings
from ssl3d.encoders.pointnet import PointNetSettings
from ssl3d.encoders.pointnet2 import PointNet2Settings
from ssl3d.encoders.size import build_encoder
from ssl3d.encoders.surfelnet import SurfelNetSettings
from ssl3d.encoders.surfels import SurfelSettings
from ssl3d.encoders.transformer import TransformerSettings

ENCODERS: Registry[EncoderSettings] = Registry("encoder")
ENCODERS.add("pointnet", PointNetSettings)
ENCODERS.add("pointnet-plain", PointNetSettings, input_transform=False, feature_transform=False)
ENCODERS.add("pointnet2", PointNet2Settings)
ENCODERS.add("dgcnn", DgcnnSettings)
ENCODERS.add("transformer", TransformerSettings)
ENCODERS.add("transformer-base", TransformerSettings, width=768, heads=12)
ENCODERS.add("transformer-large", TransformerSettings, width=1024, heads=16, depth=24)
ENCODERS.add("transformer-giant", TransformerSettings, width=1536, heads=24, depth=32)
ENCODERS.add("pointmlp", PointMlpSettings)
ENCODERS.add("pointmlp-elite", PointMlpSettings, elite=True, width=32)
ENCODERS.add("surfelnet", SurfelNetSettings)
ENCODERS.add("surfelnet-large", SurfelNetSettings, width=256, groups=64, depth=4)
ENCODERS.add("surfels", SurfelSettings)

__all__ = [
    "ENCODERS",
    "XYZ",
    "Channels",
    "Encoder",
    "EncoderSettings",
    "Encoding",
    "Level",
    "PointDecoder",
    "build_encoder",
]

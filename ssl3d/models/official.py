"""What the official repositories call our tensors: Point-MAE, Point_Simsiam and yanx27's PointNet++."""

from collections.abc import Iterator

from torch import nn

from ssl3d.core.errors import BadInput
from ssl3d.encoders import Encoder
from ssl3d.encoders.dgcnn import Dgcnn
from ssl3d.encoders.pointmlp import PointMlp
from ssl3d.encoders.pointnet import PointNet
from ssl3d.encoders.pointnet2 import PointNet2
from ssl3d.encoders.transformer import Transformer

Pairs = Iterator[tuple[str, str]]
"""The official path of a layer or parameter, and ours."""

_BLOCK = {
    "norm1": "attention_norm",
    "attn.qkv": "qkv",
    "attn.proj": "projection",
    "norm2": "mlp_norm",
    "mlp.fc1": "mlp.0",
    "mlp.fc2": "mlp.2",
}


def encoder_keys(encoder: Encoder) -> dict[str, str]:
    """Return our name for each official tensor of `encoder`."""
    match encoder:
        case Transformer():
            pairs = _transformer(encoder.settings.depth)
        case PointNet():
            pairs = _pointnet()
        case PointNet2():
            pairs = _pointnet2(encoder.settings.multi_scale)
        case Dgcnn():
            pairs = _dgcnn()
        case PointMlp():
            pairs = _pointmlp()
        case _:
            raise BadInput(f"The encoder {encoder.settings.name} has no official checkpoints to import.")
    return tensor_keys(encoder, pairs)


def tensor_keys(module: nn.Module, pairs: Pairs) -> dict[str, str]:
    """Return our name for each official tensor of those layers in `pairs` that `module` has."""
    keys = list(module.state_dict())
    return {
        official + key.removeprefix(ours): key
        for official, ours in pairs
        for key in keys
        if key == ours or key.startswith(f"{ours}.")
    }


def stack_pairs(ours: str, depth: int, *, blocks: str, position: str, norm: str) -> Pairs:
    """Yield the pairs of the `TransformerStack` at `ours`, given the official paths of its three parts."""
    yield position, f"{ours}.position"
    for block in range(depth):
        for official, layer in _BLOCK.items():
            yield f"{blocks}.{block}.{official}", f"{ours}.blocks.{block}.{layer}"
    yield norm, f"{ours}.norm"


def _dense(linear: str, norm: str, ours: str) -> Pairs:
    yield linear, f"{ours}.linear"
    yield norm, f"{ours}.norm"


def _sequential(official: str, ours: str) -> Pairs:
    return _dense(f"{official}.0", f"{official}.1", ours)


def _transformer(depth: int) -> Pairs:
    yield "cls_token", "class_token"
    yield "cls_pos", "class_position"
    yield from _sequential("encoder.first_conv", "embedding.lift")
    yield "encoder.first_conv.3", "embedding.local"
    yield from _sequential("encoder.second_conv", "embedding.join")
    yield "encoder.second_conv.3", "embedding.out"
    yield from stack_pairs("stack", depth, blocks="blocks.blocks", position="pos_embed", norm="norm")


def _pointnet() -> Pairs:
    transforms = {"stn.": "input_transform.", "fstn.": "feature_transform."}
    for official, ours in {"": "", **transforms}.items():
        for number, layer in enumerate(("local", "pool.hidden", "pool.wide"), 1):
            yield from _dense(f"{official}conv{number}", f"{official}bn{number}", ours + layer)
    for official, ours in transforms.items():
        yield from _dense(f"{official}fc1", f"{official}bn4", f"{ours}head.0")
        yield from _dense(f"{official}fc2", f"{official}bn5", f"{ours}head.1")
        yield f"{official}fc3", f"{ours}out"


def _pointnet2(multi_scale: bool) -> Pairs:
    for depth, layer in enumerate(("first", "hidden", "last")):
        yield from _dense(f"sa3.mlp_convs.{depth}", f"sa3.mlp_bns.{depth}", f"pool.{layer}")
        for official, ours in (("sa1", "fine"), ("sa2", "coarse")):
            for ball in range(3):
                linears, norms = "mlp_convs", "mlp_bns"
                if multi_scale:
                    linears, norms = f"conv_blocks.{ball}", f"bn_blocks.{ball}"
                yield from _dense(
                    f"{official}.{linears}.{depth}", f"{official}.{norms}.{depth}", f"{ours}.{ball}.{layer}"
                )


def _dgcnn() -> Pairs:
    for number, ours in enumerate([*(f"convs.{conv}.edge" for conv in range(4)), "pool.wide"], 1):
        yield from _sequential(f"conv{number}", ours)
        yield f"bn{number}", f"{ours}.norm"  # each BN has two names


def _pointmlp() -> Pairs:
    yield from _sequential("embedding.net", "embedding")
    for stage in range(4):
        ours = f"stages.{stage}"
        yield f"local_grouper_list.{stage}.affine_alpha", f"{ours}.scale"
        yield f"local_grouper_list.{stage}.affine_beta", f"{ours}.shift"
        yield from _sequential(f"pre_blocks_list.{stage}.transfer.net", f"{ours}.transfer")
        for official, side in (("pre_blocks_list", "before"), ("pos_blocks_list", "after")):
            for block in range(2):
                operation = f"{official}.{stage}.operation.{block}"
                yield from _sequential(f"{operation}.net1", f"{ours}.{side}.{block}.first")
                yield from _sequential(f"{operation}.net2", f"{ours}.{side}.{block}.second")

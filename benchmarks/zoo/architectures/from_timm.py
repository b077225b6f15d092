from catalogue import Case, entry, images
from timm import models
from timm.models._efficientnet_builder import decode_arch_def


def classifier(net):
    return Case(net, *images((2, 3, 64, 96), (3, 3, 112, 80)))


@entry("image classification")
def resnet():
    """ResNet: One pass, to logits."""
    return classifier(models.ResNet(models.resnet.BasicBlock, (1, 1, 1, 1), channels=(8,) * 4))


@entry("image classification")
def efficientnet_same_padding():
    """EfficientNet: One pass with "same" padding, to logits."""
    blocks = decode_arch_def([["ds_r1_k3_s1_e1_c8_se0.25"], ["ir_r1_k5_s2_e4_c16_se0.25"]])
    net = models.EfficientNet(blocks, num_features=16, stem_size=8, pad_type="same")
    return Case(net, *images((2, 3, 32, 48), (3, 3, 45, 27)))


@entry("image classification")
def convnext_v2():
    """ConvNeXt V2: One pass, to logits."""
    return classifier(models.ConvNeXt(depths=(1, 1, 1, 1), dims=(8,) * 4, use_grn=True))


@entry("image classification")
def eva_rotary():
    """EVA: One pass with rotary embeddings, to logits."""
    sizes = {"embed_dim": 16, "depth": 1, "num_heads": 2}
    return classifier(models.Eva(64, 16, **sizes, use_rot_pos_emb=True, dynamic_img_size=True))


@entry("image classification")
def xcit():
    """XCiT: One pass, to logits."""
    sizes = {"embed_dim": 16, "depth": 1, "num_heads": 2, "cls_attn_layers": 1}
    return classifier(models.Xcit(64, 8, **sizes))


@entry("image classification")
def pvt_v2():
    """PVT v2: One pass, to logits."""
    sizes = {"embed_dims": (8, 16), "num_heads": (1, 2), "sr_ratios": (2, 1), "mlp_ratios": (2, 2)}
    return classifier(models.PyramidVisionTransformerV2(depths=(1, 1), **sizes, linear=True))


@entry("image classification")
def poolformer():
    """PoolFormer: One pass, to logits."""
    return classifier(models.MetaFormer(depths=(1, 1), dims=(8, 16)))

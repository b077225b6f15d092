import torch
from catalogue import Case, entry, images
from torch import nn
from torchvision import models, ops
from torchvision.models import detection, segmentation
from torchvision.models._utils import IntermediateLayerGetter
from torchvision.models.detection import anchor_utils, faster_rcnn, keypoint_rcnn, mask_rcnn
from torchvision.models.video import resnet as video

WIDTH = 32
RESIZE = {"min_size": 64, "max_size": 96}


def backbone():
    net = nn.Sequential(nn.Conv2d(3, 8, 5, 4, 2), nn.ReLU(), nn.Conv2d(8, WIDTH, 3, 2, 1))
    net.out_channels = WIDTH
    return net


def anchors():
    return anchor_utils.AnchorGenerator(((16, 32),), ((0.5, 1.0),))


def two_stages():
    return RESIZE | {
        "rpn_anchor_generator": anchors(),
        "rpn_post_nms_top_n_test": 20,
        "box_head": faster_rcnn.TwoMLPHead(WIDTH * 7 * 7, 16),
        "box_predictor": faster_rcnn.FastRCNNPredictor(16, 3),
        "box_detections_per_img": 4,
    }


def detector(net):
    return Case(net, *images((3, 60, 80), (3, 90, 70)), lambda net, image: net([image])[0])


def segmenter(net):
    return Case(net, *images((2, 3, 40, 56), (3, 3, 67, 45)), lambda net, x: net(x)["out"])


@entry("detection", quick=True)
def faster_r_cnn():
    """Faster R-CNN: One image to boxes, with resizing and NMS."""
    return detector(detection.FasterRCNN(backbone(), **two_stages()))


@entry("segmentation")
def mask_r_cnn():
    """Mask R-CNN: One image to boxes and masks, with resizing and NMS."""
    head, predictor = mask_rcnn.MaskRCNNHeads(WIDTH, [8], 1), mask_rcnn.MaskRCNNPredictor(8, 8, 3)
    return detector(
        detection.MaskRCNN(backbone(), **two_stages(), mask_head=head, mask_predictor=predictor)
    )


@entry("detection")
def keypoint_r_cnn():
    """Keypoint R-CNN: One image to boxes and keypoints, with resizing and NMS."""
    heads = {
        "keypoint_head": keypoint_rcnn.KeypointRCNNHeads(WIDTH, [8]),
        "keypoint_predictor": keypoint_rcnn.KeypointRCNNPredictor(8, 3),
    }
    return detector(detection.KeypointRCNN(backbone(), **two_stages(), **heads))


@entry("detection")
def retinanet():
    """RetinaNet: One image to boxes, with resizing and NMS."""
    limits = {"score_thresh": 0.01, "topk_candidates": 50, "detections_per_img": 6}
    return detector(
        detection.RetinaNet(backbone(), 3, **RESIZE, anchor_generator=anchors(), **limits)
    )


@entry("detection")
def ssd():
    """SSD: One image to boxes, with resizing and NMS."""
    boxes = anchor_utils.DefaultBoxGenerator([[2]])
    features = backbone()
    features.out_channels = [WIDTH]
    return detector(detection.ssd.SSD(features, boxes, (48, 48), 3, detections_per_img=6))


@entry("detection")
def roi_pool():
    """RoIPool: Pooling the features of given boxes."""

    def inputs(height, width, count):
        corner = torch.rand(count, 2) * 20
        boxes = torch.cat([corner, corner + torch.rand(count, 2) * 30], 1)
        return torch.rand(1, 3, height, width), boxes

    net = nn.ModuleList([backbone(), ops.RoIPool(3, 1 / 8)])
    return Case(
        net,
        inputs(48, 64, 4),
        inputs(72, 40, 7),
        lambda net, image, boxes: net[1](net[0](image), [boxes]),
    )


@entry("segmentation")
def deeplab_v3():
    """DeepLabV3: One pass, to logits for each pixel."""
    features = IntermediateLayerGetter(backbone(), {"2": "out"})
    return segmenter(segmentation.DeepLabV3(features, segmentation.deeplabv3.DeepLabHead(WIDTH, 3)))


@entry("segmentation")
def lr_aspp():
    """LR-ASPP: One pass, to logits for each pixel."""
    features = IntermediateLayerGetter(backbone(), {"1": "low", "2": "high"})
    return segmenter(segmentation.LRASPP(features, 8, WIDTH, 3, 8))


@entry("image classification")
def shufflenet_v2():
    """ShuffleNet V2: One pass, to logits."""
    net = models.ShuffleNetV2([2, 1, 1], [8, 8, 16, 16, 16])
    return Case(net, *images((2, 3, 64, 96), (3, 3, 99, 70)))


@entry("image classification")
def swin_v2():
    """Swin V2: One pass, to logits."""
    block = models.swin_transformer.SwinTransformerBlockV2
    net = models.SwinTransformer([2, 2], 8, [2], [2], [4, 4], block=block)
    return Case(net, *images((2, 3, 32, 48), (3, 3, 44, 28)))


@entry("video classification")
def r2plus1d():
    """R(2+1)D: One pass over a clip, to logits."""
    net = video.VideoResNet(video.BasicBlock, [video.Conv2Plus1D] * 4, [1] * 4, video.R2Plus1dStem)
    return Case(net, *images((2, 3, 10, 24, 32), (1, 3, 12, 36, 20)))

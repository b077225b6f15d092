import copy

import kornia
import torch
from catalogue import Case, entry, images


def function(call, example, second):
    return Case(torch.nn.Identity(), example, second, lambda _, *inputs: call(*inputs))


@entry("edge detection")
def canny():
    """Canny: The magnitudes and edges of an image."""
    return Case(kornia.filters.Canny(), *images((2, 3, 16, 24), (3, 3, 31, 20)))


@entry("geometry")
def homography():
    """Homography: find_homography_dlt on matched points."""

    def matches(batch, count):
        points = torch.rand(batch, count, 2)
        return points, points * 1.2 + 0.1 + torch.randn_like(points) * 0.01

    return function(kornia.geometry.find_homography_dlt, matches(2, 8), matches(3, 13))


@entry("geometry")
def warp_perspective():
    """warp_perspective: Warping an image by a matrix."""

    def inputs(batch, height, width):
        matrix = torch.eye(3) + torch.randn(batch, 3, 3) * 0.01
        return torch.rand(batch, 3, height, width), matrix

    return function(
        lambda image, matrix: kornia.geometry.warp_perspective(image, matrix, image.shape[2:]),
        inputs(2, 16, 24),
        inputs(4, 31, 20),
    )


@entry("local features")
def sift_descriptor():
    """SIFT: The descriptors of patches of a fixed size."""
    return Case(kornia.feature.SIFTDescriptor(16), *images((2, 1, 16, 16), (5, 1, 16, 16)))


@entry("local features")
def hardnet():
    """HardNet: The descriptors of patches of a fixed size."""
    return Case(kornia.feature.HardNet(pretrained=False), *images((2, 1, 32, 32), (5, 1, 32, 32)))


@entry("local features")
def mutual_matching():
    """DescriptorMatcher: Matching mutual nearest neighbours."""

    def descriptors(first, second):
        return torch.randn(first, 4), torch.randn(second, 4)

    net = kornia.feature.DescriptorMatcher("smnn", 0.95)
    return Case(net, descriptors(9, 12), descriptors(21, 16))


@entry("image quality")
def ssim():
    """SSIM: The similarity map of two images."""

    def pair(*shape):
        return torch.rand(shape), torch.rand(shape)

    return Case(kornia.metrics.SSIM(5), pair(2, 3, 16, 24), pair(4, 3, 31, 20))


@entry("local features")
def loftr():
    """LoFTR: The matched points of two images, with their confidence."""
    config = copy.deepcopy(kornia.feature.loftr.loftr.default_cfg)
    config["resnetfpn"] = {"initial_dim": 16, "block_dims": [16, 24, 32]}
    config["coarse"] |= {"d_model": 32, "nhead": 2, "layer_names": ["self", "cross"]}
    config["fine"] |= {"d_model": 16, "nhead": 2}
    config["match_coarse"] |= {"thr": 0.0, "border_rm": 1}

    def pair(*shape):
        image = torch.rand(shape)
        return image, image + 0.05 * torch.rand(shape)

    def match(net, first, second):
        return net({"image0": first, "image1": second})

    net = kornia.feature.LoFTR(None, config)
    return Case(net, pair(2, 1, 48, 64), pair(3, 1, 72, 56), match)

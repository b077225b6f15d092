import pytest
import torch
from exporting import assert_exports, assert_matches, export, plain_runner

pytestmark = [pytest.mark.zoo, pytest.mark.filterwarnings("error::UserWarning")]
SIZES = (0, 1, 60)


@pytest.fixture
def ops():
    from torchvision import ops

    return ops


def scene(n, generator):
    """Some boxes are narrower than a cell, and some reach beyond the image."""
    corner = torch.rand(n, 2, generator=generator) * 40 - 5
    boxes = torch.cat([corner, corner + torch.rand(n, 2, generator=generator) ** 2 * 40], 1)
    labels, scores = torch.randint(2, (n,), generator=generator), torch.rand(n, generator=generator)
    return torch.randn(2, 3, n + 9, 12, generator=generator), boxes, labels, scores


def test_pooling_of_regions(ops):
    def function(x, boxes, labels, _):
        rois = torch.cat([labels[:, None], boxes], 1)
        return (
            ops.roi_pool(x, rois, (3, 2), 0.25),
            ops.roi_align(x, rois, (3, 2), 0.25),
            ops.roi_align(x, rois, 2, 0.25, sampling_ratio=2, aligned=True),
        )

    assert_exports(function, scene, SIZES, rtol=1e-4, atol=1e-5)


def test_suppression(ops):
    def function(_, boxes, labels, scores):
        return ops.nms(boxes, scores, 0.1), ops.batched_nms(boxes, scores, labels, 0.1)

    assert_exports(function, scene, (*SIZES, 1500))


def test_an_old_script_settles_for_the_opset_of_a_deformable_convolution(ops):
    layer, inputs = ops.DeformConv2d(2, 2, 3), (torch.randn(1, 2, 6, 6), torch.randn(1, 18, 4, 4))
    with pytest.warns(UserWarning, match="no DeformConv.*at opset 19 instead"):
        program = export(layer, inputs, opset_version=17, dynamo=False)
    assert_matches(plain_runner(program)(*inputs), layer(*inputs))


def test_a_photograph_of_any_size_with_its_channels_last():
    from torchvision.transforms import v2

    steps = v2.ToImage(), v2.Resize(12), v2.CenterCrop(10), v2.ToDtype(torch.float32, scale=True)

    def prepare(photo):
        return v2.Compose(steps)(photo.permute(2, 0, 1)) + 0

    generator = torch.Generator().manual_seed(0)
    sizes = (20, 31), (45, 17), (12, 12), (7, 9)
    photos = [torch.randint(256, (*size, 3), generator=generator).byte() for size in sizes]
    run = plain_runner(export(prepare, photos[:1], [[0, 1]]))
    for photo in photos:
        assert_matches(run(photo), prepare(photo).as_subclass(torch.Tensor))

"""Packages with one model each. Each function imports its own, so that a run loads no other."""

import torch
from catalogue import Case, entry, images


@entry("detection", package="ultralytics")
def yolo():
    """YOLO11: Detection with Ultralytics' own non_max_suppression."""
    from ultralytics.nn.tasks import DetectionModel
    from ultralytics.utils.nms import non_max_suppression

    def detect(net, image):
        return non_max_suppression(net(image)[0], conf_thres=0.002)

    net = DetectionModel("yolo11n.yaml", nc=3, verbose=False)
    return Case(net, *images((2, 3, 64, 96), (2, 3, 128, 64)), detect)


@entry("segmentation", package="monai")
def swin_unetr():
    """SwinUNETR: Two-dimensional, at any size that 32 divides."""
    from monai.networks.nets import SwinUNETR

    net = SwinUNETR(1, 2, feature_size=12, spatial_dims=2)
    return Case(net, *images((2, 1, 64, 96), (3, 1, 128, 64)))


@entry("speech recognition", package="whisper")
def openai_whisper():
    """OpenAI's Whisper: One pass from a log-mel spectrogram and tokens to logits."""
    from whisper.model import ModelDimensions, Whisper

    net = Whisper(ModelDimensions(8, 10, 16, 2, 1, 50, 20, 16, 2, 2))
    torch.nn.init.normal_(net.decoder.positional_embedding)  # It starts uninitialised.
    calls = ((torch.randn(n, 8, 20), torch.randint(50, (n, k))) for n, k in ((2, 5), (3, 9)))
    return Case(net, *calls)


@entry("tagging", package="torchcrf")
def crf_decode():
    """CRF: Viterbi decoding of a padded batch, with the paths joined into one tensor."""
    from torchcrf import CRF

    def decode(net, emissions, mask):
        return torch.cat([torch.tensor(path) for path in net.decode(emissions, mask)])

    def inputs(*lengths):
        mask = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
        return torch.randn(*mask.shape, 4), mask

    return Case(CRF(4, batch_first=True), inputs(5, 3), inputs(6, 9, 2), decode)


@entry("molecules", package="torchani")
def ani_forces():
    """TorchANI: Energies, and the forces that are their gradient."""
    from torchani.arch import simple_ani

    def forces(net, species, positions):
        with torch.enable_grad():
            positions = positions.detach().requires_grad_()
            energies = net((species, positions)).energies
            return energies.detach(), -torch.autograd.grad(energies.sum(), positions)[0]

    def molecules(count, atoms):
        species = torch.tensor([1, 6])[torch.randint(2, (count, atoms))]
        return species, torch.rand(count, atoms, 3) * 4

    net = simple_ani(["H", "C"], "wb97x-631gd")
    return Case(net, molecules(2, 5), molecules(4, 7), forces)

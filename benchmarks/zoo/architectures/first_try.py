"""One model from each of 25 packages, listed before any was tried.

Each function imports its package itself, so that a run of one model loads no other.
"""

import torch
from catalogue import Case, entry, images, signals
from torch import nn


def tokens(*shapes):
    return [(torch.randint(1, 50, shape),) for shape in shapes]


@entry("segmentation", package="segmentation_models_pytorch")
def deeplabv3_plus():
    """DeepLabV3+: A ResNet-18 encoder, at any size that 16 divides."""
    from segmentation_models_pytorch import DeepLabV3Plus

    net = DeepLabV3Plus("resnet18", encoder_weights=None, decoder_channels=16, classes=3)
    return Case(net, *images((2, 3, 64, 96), (3, 3, 80, 48)))


@entry("image classification", package="vit_pytorch")
def max_vit():
    """MaxViT: Block and grid attention, written with einops."""
    from vit_pytorch.max_vit import MaxViT

    net = MaxViT(num_classes=5, dim=16, depth=(1, 1), dim_head=8, window_size=2)
    return Case(net, *images((2, 3, 32, 48), (3, 3, 64, 32)))


@entry("language modelling", package="x_transformers")
def x_decoder():
    """x-transformers Decoder: One pass, with rotary positions."""
    from x_transformers import Decoder, TransformerWrapper

    layers = Decoder(dim=32, depth=2, heads=2, rotary_pos_emb=True)
    net = TransformerWrapper(num_tokens=50, max_seq_len=64, attn_layers=layers)
    return Case(net, *tokens((2, 7), (3, 12)))


@entry("quantization", package="vector_quantize_pytorch")
def residual_vq():
    """ResidualVQ: The quantized vectors and their codes."""
    from vector_quantize_pytorch import ResidualVQ

    net = ResidualVQ(dim=8, num_quantizers=3, codebook_size=16)
    return Case(net, *signals((2, 7, 8), (3, 12, 8)), lambda net, x: net(x)[:2])


@entry("image and text", package="open_clip")
def open_clip():
    """OpenCLIP: The embeddings of images and of texts."""
    from open_clip.model import CLIP

    vision = {"layers": 1, "width": 32, "head_width": 16, "patch_size": 8, "image_size": 32}
    text = {"context_length": 8, "vocab_size": 50, "width": 32, "heads": 2, "layers": 1}

    def inputs(pictures, texts):
        return torch.rand(pictures, 3, 32, 32), torch.randint(1, 50, (texts, 8))

    return Case(CLIP(16, vision, text), inputs(2, 4), inputs(3, 5))


@entry("image classification", package="efficientnet_pytorch")
def efficientnet_b0():
    """EfficientNet-B0: With padding that is computed from each image's size."""
    from efficientnet_pytorch import EfficientNet

    narrow = {"width_coefficient": 0.25, "depth_coefficient": 0.25}
    net = EfficientNet.from_name("efficientnet-b0", image_size=None, num_classes=5, **narrow)
    return Case(net, *images((2, 3, 64, 96), (3, 3, 75, 70)))


@entry("tabular data", package="pytorch_tabnet")
def tabnet():
    """TabNet: Sparsemax masks and ghost batch normalization."""
    from pytorch_tabnet.tab_network import TabNet

    net = TabNet(6, 3, group_attention_matrix=torch.eye(6))
    return Case(net, *signals((4, 6), (9, 6)))


@entry("tabular data", package="rtdl_revisiting_models")
def ft_transformer():
    """FT-Transformer: Continuous and categorical features."""
    from rtdl_revisiting_models import FTTransformer

    options = FTTransformer.get_default_kwargs(n_blocks=1)
    net = FTTransformer(n_cont_features=4, cat_cardinalities=[3, 5], d_out=2, **options)
    return Case(net, *((torch.randn(n, 4), torch.randint(3, (n, 2))) for n in (4, 9)))


@entry("time series", package="pytorch_tcn")
def tcn():
    """TCN: Causal dilated convolutions over a whole sequence."""
    from pytorch_tcn import TCN

    return Case(TCN(3, [8, 8], use_skip_connections=True), *signals((2, 3, 20), (3, 3, 33)))


@entry("differential equations", package="torchdiffeq")
def neural_ode():
    """Neural ODE: odeint with the Runge-Kutta method on a fixed grid."""
    from torchdiffeq import odeint

    def solve(net, start):
        return odeint(lambda t, y: net(y), start, torch.linspace(0, 1, 4), method="rk4")

    net = nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 3))
    return Case(net, *signals((2, 3), (5, 3)), solve)


@entry("density estimation", package="zuko")
def zuko_spline_flow():
    """Neural spline flow: The log-density of samples, given a context."""
    from zuko.flows import NSF

    net = NSF(3, 2, transforms=2, hidden_features=[16])
    calls = ((torch.randn(n, 3), torch.randn(n, 2)) for n in (4, 9))
    return Case(net, *calls, lambda net, x, context: net(context).log_prob(x))


@entry("molecules", package="e3nn")
def tensor_product():
    """e3nn: A tensor product of features with spherical harmonics."""
    from e3nn import o3

    def call(net, features, vectors):
        return net(features, o3.spherical_harmonics([0, 1, 2], vectors, True))

    net = o3.FullyConnectedTensorProduct("2x0e + 2x1o", "0e + 1o + 2e", "2x0e + 2x1o")
    return Case(net, *((torch.randn(n, 8), torch.randn(n, 3)) for n in (4, 11)), call)


@entry("source separation", package="demucs")
def hybrid_demucs():
    """Hybrid Transformer Demucs: From a waveform to its sources, through the STFT and back."""
    from demucs.htdemucs import HTDemucs

    small = {"channels": 8, "depth": 2, "nfft": 128, "t_layers": 2, "t_heads": 2}
    net = HTDemucs(["drums", "vocals"], use_train_segment=False, **small)
    return Case(net, *signals((2, 2, 700), (3, 2, 1100)))


@entry("resampling", package="julius")
def julius_resample():
    """ResampleFrac: From 44.1 to 16 kHz."""
    from julius import ResampleFrac

    return Case(ResampleFrac(44100, 16000), *signals((2, 1000), (3, 2345)))


@entry("audio codec", package="encodec")
def seanet():
    """EnCodec: Its SEANet encoder and decoder."""
    from encodec.modules import SEANetDecoder, SEANetEncoder

    small = {"dimension": 8, "n_filters": 4, "ratios": [4, 2], "lstm": 1}
    net = nn.Sequential(SEANetEncoder(**small), SEANetDecoder(**small))
    return Case(net, *signals((2, 1, 160), (3, 1, 333)))


@entry("face recognition", package="facenet_pytorch")
def facenet():
    """FaceNet: The embeddings of InceptionResnetV1."""
    from facenet_pytorch import InceptionResnetV1

    return Case(InceptionResnetV1(), *images((2, 3, 80, 96), (3, 3, 101, 88)))


@entry("spiking networks", package="snntorch")
def leaky_neurons():
    """snnTorch Leaky: Integrate-and-fire neurons, in a loop over time."""
    from snntorch import Leaky

    def call(net, currents):
        potential, spikes = net[1].reset_mem(), []
        for current in currents:
            spike, potential = net[1](net[0](current), potential)
            spikes.append(spike)
        return torch.stack(spikes), potential

    net = nn.ModuleList([nn.Linear(4, 6), Leaky(beta=0.9)])
    return Case(net, *signals((5, 2, 4), (9, 3, 4)), call)


@entry("language modelling", package="peft")
def lora():
    """LoRA: One pass of a Llama with adapters that are not merged."""
    from peft import LoraConfig, get_peft_model
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    base = LlamaForCausalLM(LlamaConfig(vocab_size=50, num_hidden_layers=1, **sizes))
    net = get_peft_model(base, LoraConfig(task_type="CAUSAL_LM", r=2))
    return Case(net, *tokens((2, 7), (3, 12)), lambda net, ids: net(ids, use_cache=False).logits)


@entry("image quality", package="pytorch_msssim")
def multiscale_ssim():
    """MS-SSIM: The similarity of two images at five scales."""
    from pytorch_msssim import MS_SSIM

    def pair(*shape):
        image = torch.rand(shape)
        return image, image + 0.1 * torch.rand(shape)

    net = MS_SSIM(data_range=1, size_average=False, win_size=3)
    return Case(net, pair(2, 3, 64, 48), pair(4, 3, 51, 77))


@entry("signal processing", package="ptwt")
def wavelets():
    """wavedec2: Two levels of a Daubechies wavelet transform."""
    from ptwt import wavedec2

    calls = signals((2, 24, 32), (3, 37, 28))
    return Case(nn.Identity(), *calls, lambda _, x: wavedec2(x, "db2", level=2))


@entry("super-resolution", package="spandrel")
def swin_ir():
    """SwinIR: Upscaling an image of any size."""
    from spandrel.architectures.SwinIR import SwinIR

    small = {"embed_dim": 12, "depths": [2], "num_heads": [2], "window_size": 4, "img_size": 16}
    net = SwinIR(upscale=2, upsampler="pixelshuffledirect", **small)
    return Case(net, *images((2, 3, 12, 20), (4, 3, 19, 14)))


@entry("time series", package="ncps")
def closed_form_continuous():
    """CfC: A liquid network with sparse wiring, over a whole sequence."""
    from ncps.torch import CfC
    from ncps.wirings import AutoNCP

    return Case(CfC(3, AutoNCP(12, 2)), *signals((2, 5, 3), (4, 9, 3)))


@entry("sequence modelling", package="mambapy")
def mamba_parallel_scan():
    """mamba.py: One pass, with its parallel scan."""
    from mambapy.mamba import Mamba, MambaConfig

    return Case(Mamba(MambaConfig(d_model=8, n_layers=1)), *signals((2, 7, 8), (3, 20, 8)))


@entry("audio features", package="nnAudio")
def constant_q():
    """CQT: The constant-Q transform of a waveform."""
    from nnAudio.features import CQT

    net = CQT(sr=8000, hop_length=64, fmin=400, n_bins=24, verbose=False)
    return Case(net, *signals((2, 1000), (3, 1777)))


@entry("attention", package="entmax")
def entmax_bisect():
    """entmax: A sparse softmax, found by bisection."""
    from entmax import EntmaxBisect

    return Case(EntmaxBisect(alpha=1.5, n_iter=25), *signals((2, 7), (3, 12)))

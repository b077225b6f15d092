import diffusers
import torch
from catalogue import Case, entry, images

WIDTHS = {"block_out_channels": (8, 16), "layers_per_block": 1, "norm_num_groups": 4}
CODER = WIDTHS | {
    "down_block_types": ("DownEncoderBlock2D",) * 2,
    "up_block_types": ("UpDecoderBlock2D",) * 2,
}
PLAIN_BLOCKS = {"down_block_types": ("DownBlock2D",) * 2, "up_block_types": ("UpBlock2D",) * 2}


def sample(net, *inputs):
    return net(*inputs).sample


@entry("image generation", quick=True)
def unet_conditional():
    """Stable Diffusion UNet: One denoising step, with attention only in the middle block."""
    net = diffusers.UNet2DConditionModel(
        **WIDTHS, **PLAIN_BLOCKS, cross_attention_dim=8, attention_head_dim=2
    )
    example = torch.randn(2, 4, 8, 12), torch.tensor([10.0]), torch.randn(2, 5, 8)
    second = torch.randn(3, 4, 16, 10), torch.tensor([500.0]), torch.randn(3, 7, 8)
    return Case(net, example, second, sample)


@entry("image generation")
def autoencoder_kl():
    """AutoencoderKL (VAE): Encoding and then decoding an image."""
    return Case(diffusers.AutoencoderKL(**CODER), *images((2, 3, 8, 12), (3, 3, 16, 10)), sample)


@entry("image generation")
def vq_model():
    """VQ-VAE: Encoding, quantising and decoding an image."""
    net = diffusers.VQModel(**CODER, num_vq_embeddings=16, mid_block_add_attention=False)
    return Case(net, *images((2, 3, 8, 12), (3, 3, 16, 10)), sample)


@entry("image generation")
def dit():
    """DiT: One denoising step."""

    def inputs(batch, side):
        return torch.randn(batch, 4, side, side), *torch.randint(1000, (2, batch)).unbind()

    net = diffusers.DiTTransformer2DModel(2, 8, num_layers=1, sample_size=8)
    return Case(net, inputs(2, 8), inputs(3, 12), sample)


@entry("image generation")
def flux():
    """FLUX: One denoising step of the transformer."""

    def inputs(batch, patches, tokens):
        states = torch.randn(batch, patches, 4), torch.randn(batch, tokens, 8)
        positions = torch.randint(9, (patches, 3)).float(), torch.zeros(tokens, 3)
        return *states, torch.randn(batch, 8), torch.rand(batch), *positions

    net = diffusers.FluxTransformer2DModel(
        in_channels=4,
        num_layers=1,
        num_single_layers=1,
        attention_head_dim=8,
        num_attention_heads=2,
        joint_attention_dim=8,
        pooled_projection_dim=8,
        axes_dims_rope=(2, 2, 4),
    )
    return Case(net, inputs(2, 6, 4), inputs(3, 12, 7), sample)

from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from diffusers import (
    AutoencoderKL,
    DDIMScheduler,
    FluxTransformer2DModel,
    StableDiffusionPipeline,
    UNet2DConditionModel,
)
from diffusers.models.activations import GEGLU
from diffusers.utils import is_torch_npu_available

from libraries.checks import (
    FusedCalls,
    assert_as_accurate,
    assert_close,
    assert_gradients_close,
    gradients,
)


def test_diffusers_detects_the_package():
    assert is_torch_npu_available()


def tiny_pipeline():
    blocks = {"block_out_channels": (8, 16), "norm_num_groups": 4, "layers_per_block": 1}
    unet = UNet2DConditionModel(
        sample_size=8,
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
        cross_attention_dim=16,
        attention_head_dim=2,
        **blocks,
    )
    vae = AutoencoderKL(
        down_block_types=("DownEncoderBlock2D",) * 2,
        up_block_types=("UpDecoderBlock2D",) * 2,
        **blocks,
    )
    scheduler = DDIMScheduler(clip_sample=False, steps_offset=1)
    pipeline = StableDiffusionPipeline(vae, None, None, unet, scheduler, None, None, None, False)
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def paint(device, dtype, offload=False):
    pipeline = tiny_pipeline().to(dtype=dtype)
    prompt, negative = torch.randn(2, 1, 5, 16).to(device, dtype)
    latents = torch.randn(1, 4, 8, 8).to(device, dtype)
    if offload:
        pipeline.enable_model_cpu_offload()
    else:
        pipeline.to(device)
    if device == "npu":
        pipeline.unet.enable_npu_flash_attention()
    # On npu, diffusers approximates this activation, so the reference must too.
    with mock.patch.object(GEGLU, "gelu", lambda self, gate: F.gelu(gate, approximate="tanh")):
        return pipeline(
            prompt_embeds=prompt,
            negative_prompt_embeds=negative,
            latents=latents,
            num_inference_steps=3,
            output_type="pt",
        ).images


@pytest.mark.parametrize("offload", [False, True], ids=["resident", "offloaded"])
def test_a_pipeline_paints_the_image_of_the_cpu(reference, offload):
    image = paint("npu", torch.float32, offload)
    assert image.device.type == "npu"
    assert_close(image, reference.cpu(paint, torch.float32), terms=144)  # a convolution's sum


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_a_pipeline_with_npu_attention(reference, dtype):
    with FusedCalls() as calls:
        image = paint("npu", dtype)
    assert {"npu_fusion_attention", "npu_geglu"} <= calls.names
    assert_as_accurate(image, reference.cpu(paint, dtype), reference.cpu(paint, torch.float32))


def flux_gradients(device):
    model = FluxTransformer2DModel(
        in_channels=4,
        num_layers=1,
        num_single_layers=1,
        attention_head_dim=16,
        num_attention_heads=2,
        joint_attention_dim=8,
        pooled_projection_dim=8,
        axes_dims_rope=(4, 4, 8),
    ).to(device)
    inputs = {
        "hidden_states": torch.randn(2, 16, 4),
        "encoder_hidden_states": torch.randn(2, 5, 8),
        "pooled_projections": torch.randn(2, 8),
        "timestep": torch.rand(2),
        "img_ids": torch.rand(16, 3),
        "txt_ids": torch.rand(5, 3),
    }
    if device == "npu":
        model.set_attention_backend("_native_npu")
    model(**{key: x.to(device) for key, x in inputs.items()}).sample.square().mean().backward()
    return gradients(model)


def test_flux_trains_with_the_npu_attention_backend(reference):
    with FusedCalls() as calls:
        actual, expected = reference.both(flux_gradients)
    assert "npu_fusion_attention" in calls.names
    assert_gradients_close(actual, expected)


def geglu(device):
    return GEGLU(8, 8).to(device)(4 * torch.randn(16, 8).to(device)).detach()


def test_library_quirk_geglu_is_approximate_on_npu(reference):
    actual, expected = reference.both(geglu)
    assert 1e-4 < (actual.cpu() - expected).abs().max() < 1e-2


def test_library_bug_geglu_calls_the_npu_operator_on_cpu_tensors():
    with pytest.raises(NotImplementedError, match=r"npu_geglu.*CPU"):
        geglu("cpu")

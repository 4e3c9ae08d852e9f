"""Whole networks on the software GPUs."""

import pytest
import timm
import torch
import torchvision
import transformers
from torch import nn

import sol
from architectures import tensors_of
from harness import assert_matches, assert_same_training, counting, full, gradients_of
from language_models import CONFIGS, SMALL, random_prompts
from software_gpus import GPUS
from test_generation import check_generation
from test_models import padded_tokens

pytestmark = [pytest.mark.debian, pytest.mark.slow]

# PoCL takes a second to build each kernel.
QUICKER_ON_VULKAN = ["vulkan", full("opencl")]
DECODERS = {name: CONFIGS[name] for name in ("gpt2", "llama")} | {
    "opt": lambda: transformers.OPTConfig(
        hidden_size=64,
        ffn_dim=96,
        num_hidden_layers=2,
        num_attention_heads=4,
        word_embed_proj_dim=64,
        init_std=0.3,
        **SMALL,
    )
}


def check(device, model, make):
    sol.device.set(device)
    fast = sol.optimize(model.eval())
    with counting() as added:
        for batch in (2, 1):
            inputs = make(batch)
            assert_matches(tensors_of(fast(**inputs)), tensors_of(model(**inputs)))
    assert (added["compiled_calls"], added["eager_calls"], added["fallback_ops"]) == (2, 0, 0)
    assert added["weight_bytes_uploaded"] >= sum(parameter.nbytes for parameter in model.parameters())


def pictures(batch):
    return {"x": torch.randn(batch, 3, 224, 224)}


@pytest.mark.full
@pytest.mark.parametrize("freeze", [False, True])
@pytest.mark.parametrize("name", ["resnet18.a1_in1k", "mobilenetv2_100.ra_in1k"])
@pytest.mark.parametrize("device", GPUS)
def test_a_pretrained_convolutional_network(device, name, freeze):
    sol.config["freeze"] = freeze
    model = timm.create_model(f"hf-hub:timm/{name}", pretrained=True).eval()
    sol.device.set(device)
    fast = sol.optimize(model)
    with counting() as added:
        for batch in (2, 1):
            inputs = pictures(batch)
            assert_matches(fast(**inputs), model(**inputs))
    assert (added["compiled_calls"], added["eager_calls"], added["fallback_ops"]) == (2, 0, 0)
    assert added["bytes_downloaded"] == 3 * 1000 * 4


@pytest.mark.full
@pytest.mark.parametrize("device", GPUS)
def test_pretrained_distilbert(device):
    check(device, transformers.AutoModel.from_pretrained("distilbert/distilbert-base-uncased"), padded_tokens)


@pytest.mark.full
def test_alexnet_whose_largest_weight_exceeds_a_binding():
    check("vulkan", torchvision.models.alexnet(), pictures)


def small_cnn():
    model = nn.Sequential(
        *(nn.Conv2d(3, 8, 3, padding=1, bias=False), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(8, 8, 3, padding=1, groups=8), nn.Conv2d(8, 12, 3, stride=2), nn.Flatten(), nn.Linear(48, 10)),
    )
    return model, lambda batch: torch.randn(batch, 3, 12, 12)


def small_transformer():
    layer = nn.TransformerEncoderLayer(32, 4, 48, dropout=0, batch_first=True, activation="gelu")
    model = nn.Sequential(nn.Embedding(50, 32), layer, nn.Flatten(), nn.Linear(9 * 32, 10))
    return model, lambda batch: torch.randint(50, (batch, 9))


@pytest.mark.parametrize("make", [small_cnn, full(small_transformer)])
@pytest.mark.parametrize("device", QUICKER_ON_VULKAN)
def test_training(device, make, gradients):
    def script(optimize):
        model, inputs = make()
        fast, optimizer = optimize(model), torch.optim.SGD(model.parameters(), lr=0.05)
        for batch in (6, 6, 3):
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(fast(inputs(batch)), torch.randint(10, (batch,)))
            loss.backward()
            yield loss, gradients_of(model), list(model.buffers())
            optimizer.step()

    sol.device.set(device)
    with counting() as added:
        assert_same_training(script)
    assert (added["compiled_calls"], added["fallback_ops"], added["bytes_uploaded"] > 0) == (3, 0, True)


def check_cache_stays(model, prompts):
    sol.device.set("vulkan")
    check_generation(model, prompts, 2, do_sample=False)
    fast, tokens = sol.optimize(model), 12
    fast.generate(**prompts[0], max_new_tokens=tokens, do_sample=False)
    with counting() as added:
        fast.generate(**prompts[0], max_new_tokens=tokens, do_sample=False)
    # Only logits come back, and only tokens, positions and masks go.
    assert added["bytes_downloaded"] == tokens * model.config.vocab_size * 4
    assert added["bytes_uploaded"] <= tokens * 8 * (3 * prompts[0]["input_ids"].numel() + tokens + 2)
    assert added["weight_bytes_uploaded"] == 0


@pytest.mark.parametrize("name", [full("gpt2"), full("opt"), "llama"])
def test_a_decoder_generates_with_its_cache_on_the_device(name):
    check_cache_stays(transformers.AutoModelForCausalLM.from_config(DECODERS[name]()), list(random_prompts())[:2])


@pytest.mark.full
@pytest.mark.parametrize("name", ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_a_pretrained_decoder(name):
    prompt = transformers.AutoTokenizer.from_pretrained(name)("The capital of France is", return_tensors="pt")
    check_cache_stays(transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32), [prompt])


@pytest.mark.full
def test_beams_reorder_a_cache_that_is_on_the_device():
    sol.device.set("vulkan")
    model = transformers.AutoModelForCausalLM.from_config(DECODERS["llama"]())
    check_generation(model, random_prompts(batch=3, padded=True), 2, num_beams=2)


@pytest.mark.full
def test_stable_diffusion():
    import diffusers

    words = [
        "<|startoftext|>",
        "<|endoftext|>",
        *(letter + end for letter in "abcdefghijklmnopqrstuvwxyz" for end in ("", "</w>")),
    ]
    tokenizer = transformers.CLIPTokenizer(
        vocab={word: i for i, word in enumerate(words)}, merges=[], model_max_length=32
    )
    text = transformers.CLIPTextConfig(
        vocab_size=len(words), hidden_size=32, intermediate_size=48, num_hidden_layers=2, num_attention_heads=4,
        bos_token_id=0, eos_token_id=1,
    )  # fmt: skip
    parts = {
        "text_encoder": transformers.CLIPTextModel(text).eval(),
        "unet": diffusers.UNet2DConditionModel(
            sample_size=16,
            block_out_channels=(32, 64),
            down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
            up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
            layers_per_block=1,
            cross_attention_dim=32,
        ).eval(),
        "vae": diffusers.AutoencoderKL(
            block_out_channels=(32, 64),
            down_block_types=["DownEncoderBlock2D"] * 2,
            up_block_types=["UpDecoderBlock2D"] * 2,
        ).eval(),
    }
    scheduler = diffusers.DDIMScheduler(steps_offset=1, clip_sample=False)
    extras = {"safety_checker": None, "feature_extractor": None, "requires_safety_checker": False}
    pipeline = diffusers.StableDiffusionPipeline(**parts, tokenizer=tokenizer, scheduler=scheduler, **extras)

    def paint():
        return pipeline("a red fox", num_inference_steps=4, generator=torch.manual_seed(1), output_type="pt").images

    expected = paint()
    sol.device.set("vulkan")
    pipeline.text_encoder, pipeline.unet = sol.optimize(pipeline.text_encoder), sol.optimize(pipeline.unet)
    pipeline.vae.decoder = sol.optimize(pipeline.vae.decoder)
    with counting() as added:
        assert_matches(paint(), expected, 1e-3)
    assert expected.std() > 0.05
    assert (added["compiled_calls"], added["eager_calls"], added["fallback_ops"]) == (2 + 4 + 1, 0, 0)

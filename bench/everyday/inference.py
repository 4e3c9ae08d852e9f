"""Jobs that run a model. Each loads its library and its model, and returns the rest of the work."""

import random
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch

# It gets sol.optimize, or a function that returns its argument, and returns some of the job's results.
Work = Callable[[Callable[[Any], Any]], Any]

_WORDS = "the of a river city market light morning engine quietly between paper travel old bright under system".split()  # noqa: SIM905


def sentences(count: int, longest: int) -> list[str]:
    """Most are short, and a few are long."""
    draw = random.Random(0)
    return [" ".join(draw.choices(_WORDS, k=round(draw.triangular(3, longest, 8)))) for _ in range(count)]


def embeddings(_folder: Path) -> Work:
    from sentence_transformers import SentenceTransformer

    model, texts = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device="cpu"), sentences(2000, 100)
    return lambda optimize: optimize(model).encode(texts)[::100]


def whisper(_folder: Path) -> Work:
    """The clips are noise, so the length of a transcript is set."""
    import transformers

    pipeline = transformers.pipeline("automatic-speech-recognition", "openai/whisper-tiny", device="cpu")
    clips = [np.random.default_rng(seed).normal(0, 0.1, 16000 * (5 + seed)).astype("float32") for seed in range(16)]
    how = {"language": "en", "num_beams": 1, "min_new_tokens": 60, "max_new_tokens": 60}

    def work(optimize: Callable[[Any], Any]) -> Any:
        transcribe = optimize(pipeline)
        return [len(transcribe(clip, generate_kwargs=dict(how))["text"]) for clip in clips]

    return work


def small_stable_diffusion() -> Any:
    """Its architecture at a small size, with seeded weights."""
    import diffusers
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(
        "sentence-transformers/all-MiniLM-L6-v2", model_max_length=32
    )
    text = transformers.CLIPTextConfig(hidden_size=128, intermediate_size=512, num_hidden_layers=2)
    unet = diffusers.UNet2DConditionModel(
        sample_size=32,
        block_out_channels=(64, 128),
        layers_per_block=1,
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
        cross_attention_dim=128,
        attention_head_dim=4,
    )
    blocks = {"down_block_types": ("DownEncoderBlock2D",) * 2, "up_block_types": ("UpDecoderBlock2D",) * 2}
    vae = diffusers.AutoencoderKL(block_out_channels=(32, 64), **blocks)
    scheduler = diffusers.DDIMScheduler(steps_offset=1, clip_sample=False)
    parts = vae.eval(), transformers.CLIPTextModel(text).eval(), tokenizer, unet.eval(), scheduler
    return diffusers.StableDiffusionPipeline(*parts, None, None, requires_safety_checker=False)


def diffusion(_folder: Path) -> Work:
    pipeline = small_stable_diffusion()

    def work(optimize: Callable[[Any], Any]) -> Any:
        draw, generator = optimize(pipeline), torch.Generator().manual_seed(0)
        how = {"num_inference_steps": 25, "generator": generator, "output_type": "np"}
        return [draw(prompt, **how).images.mean((0, 1, 2)) for prompt in sentences(8, 12)]

    return work


def yolo_predict(_folder: Path) -> Work:
    """YOLO11n with seeded weights, on runs of upright and of wide photographs."""
    from ultralytics import YOLO
    from ultralytics.utils import ASSETS

    model = YOLO("yolo11n.yaml")
    pictures = [ASSETS / ("bus.jpg", "zidane.jpg")[number // 10 % 2] for number in range(200)]

    def work(optimize: Callable[[Any], Any]) -> Any:
        detector = optimize(model)
        results = [detector.predict(picture, conf=1e-5, max_det=20, verbose=False)[0] for picture in pictures]
        return [float(result.boxes.conf.sum()) for result in results]

    return work

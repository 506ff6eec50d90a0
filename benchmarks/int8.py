"""The error of 8-bit attention against fp64, on random data and on the layers of a vision and a language model."""

import argparse
import statistics
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import torch
import transformers

from benchmarks import layers
from benchmarks.sparse import dinov2
from benchmarks.sparse.errors import Layer
from flash_attn_rocm._cli.bench import kernels, report
from flash_attn_rocm._cli.terminal import table
from flash_attn_rocm._functions.attention import attend
from flash_attn_rocm._native.options import INT8_ALWAYS, Options
from flash_attn_rocm._reference.attention import attention


def error_of(layer: Layer, causal: bool) -> float:
    """Relative L2, with the output's rounding. So small a call gains nothing, and int8_attn_func would run it exact."""
    q, k, v = layer
    with kernels.recorded() as ran:
        out = attend(q, k, v, Options(None, causal, int8=INT8_ALWAYS), False)
    if not kernels.any_int8(ran):
        raise ValueError(f"{q.device} has no 8-bit kernel for head size {q.shape[3]}")
    exact = attention(q, k, v, dtype=torch.float64, causal=causal)[0]
    return float((out - exact).norm() / exact.norm())


def row(name: str, found: Iterable[Layer], causal: bool = False) -> tuple[str, str, str]:
    errors = [error_of(layer, causal) for layer in found]
    return name, f"{100 * statistics.fmean(errors):.2f}", f"{100 * max(errors):.2f}"


def random_layer(tokens: int, device: torch.device, has_offsets: bool) -> Layer:
    q, k, v = torch.randn(3, 1, tokens, 1, 128, generator=torch.Generator().manual_seed(0))
    if has_offsets:
        k[..., :4] += 30
        q[..., 4:8] += 10
    return [x.to(device, torch.bfloat16) for x in (q, k, v)]


def language_layers(name: str, text: str, tokens: int, device: torch.device) -> list[Layer]:
    auto: Any = transformers.AutoTokenizer
    ids = auto.from_pretrained(name)(text, return_tensors="pt").input_ids[:, :tokens]
    if ids.shape[1] < tokens:
        raise ValueError(f"the text has {ids.shape[1]} tokens; it needs {tokens}")
    return layers.record(layers.load(name, device), ids, tokens, causal=True)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.int8", description=__doc__)
    parser.add_argument("--photograph", type=Path, help="for the vision model")
    parser.add_argument("--text", type=Path, help="a file, for the language model")
    parser.add_argument("--vision-model", default="facebook/dinov2-small", help="(default: %(default)s)")
    parser.add_argument("--language-model", default="HuggingFaceTB/SmolLM2-135M", help="(default: %(default)s)")
    parser.add_argument("--tokens", type=int, default=1024, help="random data has four times as many")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu", type=torch.device)
    options = parser.parse_args(arguments)
    device, tokens = options.device, options.tokens
    try:
        rows = [row(name, [random_layer(4 * tokens, device, name == "Offsets")]) for name in ("Gaussian", "Offsets")]
        if options.photograph:
            model = layers.load(options.vision_model, device)
            picture = dinov2.pixels(options.photograph, round(tokens**0.5) * model.config.patch_size)
            rows.append(row(options.vision_model, dinov2.layers(model, picture)))
        if options.text:
            found = language_layers(options.language_model, options.text.read_text("utf-8-sig"), tokens, device)
            rows.append(row(options.language_model, found, causal=True))
    except (OSError, ValueError) as error:
        parser.exit(1, f"{error}\n")
    print(f"{report.describe(device)}\n\n{table(('data', 'mean over layers, %', 'worst layer, %'), *rows)}")


if __name__ == "__main__":
    main()

"""Times `generate` of a small Llama with random weights, on `rocm_fa` and on `sdpa`. The host's time is most of it."""

import argparse
import statistics
import time
from typing import Any

import torch
import transformers
from torch.nn.attention import SDPBackend, sdpa_kernel

from flash_attn_rocm import fallback_calls, register_transformers


def _model(implementation: str, device: torch.device) -> Any:
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(
        "llama",
        vocab_size=1000,
        hidden_size=512,
        intermediate_size=1024,
        num_hidden_layers=8,
        num_attention_heads=8,
        num_key_value_heads=2,
    )
    auto: Any = transformers.AutoModelForCausalLM
    return auto.from_config(config, attn_implementation=implementation).to(device, torch.bfloat16).eval()


def _seconds(model: Any, prompts: torch.Tensor, mask: torch.Tensor, tokens: int) -> float:
    start = time.perf_counter()
    model.generate(prompts, attention_mask=mask, min_new_tokens=tokens, max_new_tokens=tokens, pad_token_id=0).cpu()
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.generate", description=__doc__)
    parser.add_argument("--rounds", type=int, default=30)
    parser.add_argument("--tokens", type=int, default=16)
    options = parser.parse_args()
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    models = [_model(name, device) for name in (register_transformers(), "sdpa")]
    for name, paddings in (("one prompt", [0]), ("a padded batch", [0, 5, 9, 20])):
        prompts = torch.randint(3, 1000, (len(paddings), 40), device=device)
        mask = (torch.arange(40) >= torch.tensor(paddings)[:, None]).to(prompts)
        # cuDNN would plan again for each new length.
        with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
            rounds = [  # They take turns to go first.
                [_seconds(model, prompts, mask, options.tokens) for model in models[::turn]][::turn]
                for turn in (1, -1) * (1 + max(1, options.rounds // 2))
            ][2:]
        ours, sdpa = (statistics.median(times) * 1e3 for times in zip(*rounds, strict=True))
        ratio = statistics.median(first / second for first, second in rounds)
        print(f"{name}: rocm_fa {ours:.1f} ms, sdpa {sdpa:.1f} ms, ratio {ratio:.3f}")
    print(f"Calls handed to PyTorch: {fallback_calls() or 'none'}")


if __name__ == "__main__":
    main()

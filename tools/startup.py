"""Times the first three steps of a narrow, fully sharded model on two fresh ranks, with an empty cache and a full one.

    python -m tools.startup [MODEL:LAYERS ...] [--alone]

The peer is FSDP2 with each layer compiled. `--alone` leaves it out. Run nothing else meanwhile.
"""

import argparse
import os
import tempfile
import time

import torch
import transformers as hf

import spmd_compiler as spmd
from tests import ranks
from tools.bench import fsdp2, training
from tools.processes import median_seconds, memory

SIZES = dict(hidden_size=128, intermediate_size=384, num_attention_heads=4, num_key_value_heads=2, vocab_size=1024)


def measure(mesh, name, layers, is_peer, cache):
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = cache
    config = hf.AutoConfig.for_model(name, **SIZES, num_hidden_layers=layers, pad_token_id=0, use_cache=False)
    model, tokens = hf.AutoModelForCausalLM.from_config(config), torch.randint(SIZES["vocab_size"], (2, 64))
    if is_peer:
        step = fsdp2(model, mesh, compile_layers=True)
    else:
        spmd.distribute(model, mesh, spmd.standard_rules(model, fully_sharded="dp"))
        step = torch.compile(training(model, torch.optim.AdamW(model.parameters())), backend="spmd")
        tokens = spmd.shard_batch(tokens, mesh)
    batch, start = {"input_ids": tokens, "labels": tokens}, time.perf_counter()
    for _ in range(3):
        step(batch)
    return time.perf_counter() - start, median_seconds({"": lambda: step(batch)}, 5, 2)[""], memory("VmHWM")


def main():
    from tools import startup  # the ranks find `measure` by its module's name

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("jobs", nargs="*", default=["llama:32"])
    parser.add_argument("--alone", action="store_true")
    arguments, ranks.SECONDS = parser.parse_args(), 1200
    print("| Model | Layers | Contender | Cold (s) | Warm (s) | Step (ms) | Peak (MiB) |\n" + "|---" * 7 + "|")
    for name, layers in (job.split(":") for job in arguments.jobs):
        for is_peer in [False] if arguments.alone else [True, False]:
            with tempfile.TemporaryDirectory() as cache:
                runs = []
                for _ in range(2):
                    runs += ranks.run(
                        (2,), startup.measure, name=name, layers=int(layers), is_peer=is_peer, cache=cache
                    )[:1]
                    ranks.close()
            (cold, _, peak), (warm, step, _) = runs
            figures = f"{cold:.1f} | {warm:.1f} | {step * 1e3:.0f} | {peak >> 20}"
            print(f"| {name} | {layers} | {'FSDP2' if is_peer else 'spmd'} | {figures} |", flush=True)


if __name__ == "__main__":
    main()

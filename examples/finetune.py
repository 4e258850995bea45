"""Trains an unmodified Hugging Face model, tensor parallel and then fully sharded, beside a single-device run.

torchrun --nproc-per-node 2 finetune.py                                # a small Llama, from a config
torchrun --nproc-per-node 2 finetune.py --model distilbert/distilgpt2  # a pretrained model
"""

import argparse
import os
import statistics
import sys
import time

import torch
import torch.distributed as dist
import transformers
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

import spmd_compiler as spmd

TEXT = (
    "A compiler reads a program once and plans all of it. It knows which values are needed where, and so it can "
    "send each of them once, early, and together with others. A library that sees one step at a time knows none of "
    "this. It moves whatever the next step needs, and often moves it back again. "
)

TENSOR_PARALLEL = {
    "llama": {
        "*.[qkv]_proj.weight": Shard(0),
        "*.gate_proj.weight": Shard(0),
        "*.up_proj.weight": Shard(0),
        "*.o_proj.weight": Shard(1),
        "*.down_proj.weight": Shard(1),
        "*.embed_tokens.weight": Shard(0),
        "lm_head.weight": Shard(0),
    },
    "gpt2": {  # its linear layers store their weights transposed, and its output layer is tied to `wte`
        "*.c_attn.weight": Shard(1),
        "*.c_fc.weight": Shard(1),
        "*.c_attn.bias": Shard(0),
        "*.c_fc.bias": Shard(0),
        "*.c_proj.weight": Shard(0),
        "*.wte.weight": Shard(0),
    },
}


def load_model(name, device):
    torch.manual_seed(0)
    if name:
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    else:
        sizes = dict(vocab_size=256, hidden_size=128, intermediate_size=384, num_attention_heads=4)
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, num_hidden_layers=2))
    return model.to(device).eval()  # no dropout, so that the runs can be compared


def load_batches(name, steps, device, rows=4, length=32):
    tokens = transformers.AutoTokenizer.from_pretrained(name)(TEXT).input_ids if name else list(TEXT.encode())
    stream = torch.tensor(tokens, device=device).repeat(steps * rows * length // len(tokens) + 1)
    return stream[: steps * rows * length].view(steps, rows, length).unbind()


def training(model, steps):
    """A step, written for one device, and its schedule, which warms up from a rate of 0."""
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-4)

    def step(tokens):
        loss = model(input_ids=tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step, transformers.get_cosine_schedule_with_warmup(optimizer, max(steps // 4, 1), steps)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="", help="a model of the Llama or GPT-2 family, by name or folder")
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--backend", default="spmd")
    options = parser.parse_args()

    ranks = int(os.environ["WORLD_SIZE"])
    device = "cuda" if torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"]) else "cpu"
    dist.init_process_group("nccl" if device == "cuda" else "gloo")
    mesh = init_device_mesh(device, (ranks,), mesh_dim_names=("ranks",))
    say = print if dist.get_rank() == 0 else lambda *_: None
    transformers.logging.disable_progress_bar()

    batches = load_batches(options.model, options.steps, device)
    model = load_model(options.model, device)
    family = model.config.model_type
    if family not in TENSOR_PARALLEL:
        sys.exit(f"this example has layouts for {' and '.join(TENSOR_PARALLEL)} models, not for {family}")
    one_device, schedule = training(model, options.steps)
    expected = []
    for batch in batches:
        expected.append(one_device(batch).item())
        schedule.step()

    worst = 0.0
    for title, rules, batch_placement in (
        ("Tensor parallel", TENSOR_PARALLEL[family], Replicate()),
        ("Fully sharded", {"*": Shard(0)}, Shard(0)),
    ):
        torch.compiler.reset()
        model = spmd.distribute(load_model(options.model, device), mesh, rules)
        sharded = [p for p in model.parameters() if p.placements[0].is_shard()]
        share = sum(p.to_local().numel() for p in sharded) / sum(p.numel() for p in sharded)
        say(f"\n== {title}: this rank holds {share:.1%} of the {len(sharded)} sharded weights\n")

        spread = [distribute_tensor(batch, mesh, [batch_placement]) for batch in batches]
        say(spmd.explain(model, input_ids=spread[0], labels=spread[0], use_cache=False))

        step, schedule = training(model, options.steps)
        step = torch.compile(step, backend=options.backend)
        say(f"\n{'step':>4} {'loss':>10} {'one device':>11} {'seconds':>9}")
        seconds = []
        for index, batch in enumerate(spread):
            start = time.perf_counter()
            loss = step(batch).full_tensor().item()
            seconds.append(time.perf_counter() - start)
            schedule.step()
            worst = max(abs(loss - expected[index]), worst)
            say(f"{index + 1:4} {loss:10.5f} {expected[index]:11.5f} {seconds[-1]:9.3f}")
        say(f"A step takes {statistics.median(seconds[2:] or seconds) * 1e3:.0f} ms once compiled.")

    say(f"\nThe losses differ from one device's by at most {worst:.1e}.")
    dist.destroy_process_group()
    sys.exit(0 if worst < 1e-3 else 1)


if __name__ == "__main__":
    main()

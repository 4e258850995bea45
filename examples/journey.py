"""A whole job for a pretrained Hugging Face model: load it sharded, fine-tune, save, resume elsewhere, and generate.

    torchrun --nproc-per-node 2 journey.py distilbert/distilgpt2 --checkpoint run --until 4
    torchrun --nproc-per-node 3 journey.py distilbert/distilgpt2 --checkpoint run --until 8 --layout tensor_parallel

The second command finds the checkpoint, and goes on from step 4 on other ranks and in another layout.
"""

import argparse
import os
from pathlib import Path

import huggingface_hub
import torch
import torch.distributed as dist
import transformers
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard

import spmd_compiler as spmd

TEXT = "A compiler reads the whole program, and so it can send each value once, early, and together with others. "
ROWS, LENGTH, PROMPT = 6, 24, 5


def batch_at(step, tokens):
    """A function of the step alone, so that a resumed job sees the same data."""
    return tokens[(step * ROWS * LENGTH + torch.arange(ROWS * LENGTH)) % len(tokens)].view(ROWS, LENGTH)


def training_step(model, optimizer):
    """Written for one device."""

    def step(batch):
        loss = model(input_ids=batch, labels=batch, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step


def new_optimizer(model):
    return torch.optim.AdamW(model.parameters(), lr=1e-4)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help="a name or a folder, such as HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--checkpoint", type=Path, required=True, help="a folder that all ranks can reach")
    parser.add_argument("--until", type=int, default=4, help="the step to stop at")
    parser.add_argument("--layout", choices=["fully_sharded", "tensor_parallel"], default="fully_sharded")
    parser.add_argument("--backend", default="spmd")
    options = parser.parse_args()

    device = "cuda" if torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"]) else "cpu"
    mesh = init_device_mesh(device, (int(os.environ["WORLD_SIZE"]),), mesh_dim_names=("ranks",))
    say = print if dist.get_rank() == 0 else lambda *_: None
    folder = options.model
    if not os.path.isdir(folder):
        folder = huggingface_hub.snapshot_download(folder, allow_patterns=["*.json", "*.txt", "*.safetensors"])
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokens = torch.tensor(tokenizer(TEXT).input_ids)

    # Start: each rank reads only its shards.
    with torch.device("meta"):
        config = transformers.AutoConfig.from_pretrained(folder)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()  # no dropout
    spmd.distribute(model, mesh, spmd.standard_rules(model, **{options.layout: "ranks"}), weights=folder)
    optimizer, start = new_optimizer(model), 0

    # Resume, if a save was ever completed.
    if (options.checkpoint / ".metadata").exists():
        start = spmd.load(options.checkpoint, model=model, optimizer=optimizer, step=0)["step"]

    # Train.
    step = torch.compile(training_step(model, optimizer), backend=options.backend)
    for index in range(start, options.until):
        if options.layout == "fully_sharded":  # each rank brings its own rows
            batch = spmd.shard_batch(batch_at(index, tokens).chunk(mesh.size())[dist.get_rank()], mesh, Shard(0))
        else:
            batch = spmd.shard_batch(batch_at(index, tokens), mesh, Replicate())
        say(f"step {index + 1}: loss {step(batch).full_tensor().item():.5f}")
    if options.until > start:
        spmd.save(options.checkpoint, model=model, optimizer=optimizer, step=options.until)

    # Generate.
    prompt = tokens[None, :PROMPT].to(device)
    settings = dict(attention_mask=torch.ones_like(prompt), max_new_tokens=12, do_sample=False, use_cache=True)
    say(f"generated: {tokenizer.decode(spmd.generate(model, prompt, backend=options.backend, **settings)[0])!r}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()

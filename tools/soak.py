"""Memory while a 1 GB model is loaded, and over 2,000 steps with changing lengths. Two gloo ranks.

python -m tools.soak [loading] [steps]
"""

import random
import sys
import tempfile

import torch
import transformers as hf
from torch.distributed.tensor import Shard

import spmd_compiler as spmd
from spmd_compiler.compiler import watching
from tests import models, ranks
from tools.bench import training
from tools.processes import growth_during, memory

LARGE = hf.LlamaConfig(hidden_size=1024, intermediate_size=4096, num_attention_heads=16, num_hidden_layers=11)
WARM_UP, STEPS = 100, 2000


def load(mesh, folder, layout):
    with torch.device("meta"):
        model = hf.LlamaForCausalLM(LARGE)
    rules = spmd.standard_rules(model, **{layout: "dp"})
    return growth_during(lambda: spmd.distribute(model, mesh, rules, weights=folder))


def loading():
    with tempfile.TemporaryDirectory() as folder:
        model = hf.LlamaForCausalLM(LARGE)
        model.save_pretrained(folder)
        print(f"the model has {sum(x.nbytes for x in model.parameters()) / 1e9:.2f} GB")
        for layout, source in [("fully_sharded", folder), ("tensor_parallel", folder), ("fully_sharded", None)]:
            grown = max(ranks.run((2,), load, folder=source, layout=layout))
            print(f"{layout}, {'loaded' if source else 'initialised'}: a rank grows by at most {grown / 1e9:.2f} GB")
            ranks.close()


def train(mesh):
    model, draw = (
        spmd.distribute(models.build("llama")[0], mesh, {"*": Shard(0)}),
        random.Random(0),
    )
    step = torch.compile(training(model, torch.optim.AdamW(model.parameters())), backend="spmd")

    def run(count):
        with watching() as graphs:
            for _ in range(count):
                shape = 2, draw.randint(2, 100)
                step(spmd.shard_batch({key: torch.randint(3, 67, shape) for key in ("input_ids", "labels")}, mesh))
        return len(graphs)

    first, before = run(WARM_UP), memory()
    later = run(STEPS)
    return (
        f"{first} graphs in {WARM_UP} steps, {later} in {STEPS} more; memory grew by {(memory() - before) / 1e6:.1f} MB"
    )


def steps():
    print("\n".join(ranks.run((2,), train)))


if __name__ == "__main__":
    from tools import soak  # the ranks find their functions by the module's name

    ranks.SECONDS = 1800
    for name in sys.argv[1:] or ["loading", "steps"]:
        getattr(soak, name)()

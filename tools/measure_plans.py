"""Times the layout that `plan` chooses beside hand-written ones on two gloo ranks, and measures each one's memory.

    python -m tools.measure_plans [MODEL ...] [--link MEGABYTES_PER_SECOND]

The predictions are for the profile that `calibrate` measures there.
"""

import argparse
import copy
import functools
import statistics

import torch
import transformers as hf
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

import spmd_compiler as spmd
from spmd_compiler.cost import calibration
from spmd_compiler.report.text import size_text
from tests import ranks
from tools.bench import GPT2, training
from tools.processes import allocated_during, growth_during, held_between_steps, limit_link, median_seconds

LLAMA = dict(hidden_size=512, intermediate_size=1536, num_attention_heads=8, num_hidden_layers=1, vocab_size=4096)
MODELS = {  # a wide model with few tokens, a narrow one with many, and one with layers enough for a pipeline
    "llama": (LLAMA, (2, 128)),
    "gpt2": (GPT2 | dict(n_embd=128, n_layer=1, n_positions=256, vocab_size=1024), (8, 256)),
    "mistral": (LLAMA | dict(hidden_size=256, intermediate_size=768, num_hidden_layers=4, vocab_size=1024), (8, 128)),
}


def measure(mesh, name):
    torch._dynamo.config.recompile_limit = 16  # all layouts share the step's code
    sizes, shape = MODELS[name]
    reference = hf.AutoModelForCausalLM.from_config(hf.AutoConfig.for_model(name, **sizes, use_cache=False))
    inputs = {key: torch.randint(1000, shape) for key in ("input_ids", "labels")}
    parallel = spmd.standard_rules(reference, tensor_parallel="dp")
    layouts = {
        "chosen": {},
        "data parallel": dict(pinned={"*": Replicate()}, batch=Shard(0)),
        "fully sharded": dict(pinned={"*": Shard(0)}, batch=Shard(0)),
        "context": dict(pinned={"*": Shard(0)}, batch=Shard(1)),
        "tensor": dict(pinned=parallel, batch=Replicate()),
        "tensor, rows cut": dict(pinned=parallel, batch=Shard(0)),
        "replicated": dict(pinned={"*": Replicate()}, batch=Replicate()),
    }
    if reference.config.num_hidden_layers > 1:
        stages = spmd.standard_rules(reference, pipeline="dp")
        layouts["fully sharded, 4 micro-batches"] = layouts["fully sharded"] | dict(micro_batches=4)
        layouts["pipeline, 4 micro-batches"] = dict(pinned=stages, micro_batches=4)
    plans, steps, held, profile = {}, {}, {}, calibration.measure(torch.device("cpu"), mesh.size())
    for layout, pins in layouts.items():
        plan = plans[layout] = spmd.plan(reference, inputs, mesh, hardware=profile, **pins)
        model = spmd.distribute(copy.deepcopy(reference), mesh, plan)
        batch = {key: distribute_tensor(x, mesh, plan.inputs[key]) for key, x in inputs.items()}
        optimizer = torch.optim.AdamW(model.parameters())
        steps[layout] = functools.partial(torch.compile(training(model, optimizer), backend="spmd"), batch)
        steps[layout]()
        held[layout] = held_between_steps(optimizer)
    seconds = median_seconds(steps, rounds=5, calls=2)
    agreement = statistics.correlation([plans[x].seconds for x in plans], [seconds[x] for x in plans], method="ranked")
    rows = [
        f"| {name} | {layout} | {plan.seconds * 1e3:.0f} | {seconds[layout] * 1e3:.0f} | {size_text(plan.peak_bytes)} "
        f"| {' | '.join(size_text(held[layout] + peak(steps[layout])) for peak in (allocated_during, growth_during))} |"
        for layout, plan in plans.items()
    ]
    return [*rows, f"\nThe rank correlation of predicted and measured times is {agreement:.2f}, with {profile}"]


if __name__ == "__main__":
    from tools import measure_plans  # the ranks find `measure` by its module's name

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", default=list(MODELS))
    parser.add_argument("--link", type=float)
    arguments, ranks.SECONDS = parser.parse_args(), 1800
    if arguments.link:
        limit_link(arguments.link, 2)
    print(f"| Model | Layout | Predicted ms | Measured ms | Predicted peak | Tensors | Resident |\n{'|---' * 7}|")
    for each in arguments.models:
        print("\n".join(ranks.run((2,), measure_plans.measure, name=each)[0]), flush=True)
        ranks.close()

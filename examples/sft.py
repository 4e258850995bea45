"""Fine-tunes a chat model through TRL's SFTTrainer, resumes, exports it, and generates from the export.

    torchrun --nproc-per-node 2 sft.py --output run --until 4
    torchrun --nproc-per-node 2 sft.py --output run

The first command stops halfway, and the second goes on from its checkpoint. `spmd.trainer` is all that is not stock.
"""

import argparse
from pathlib import Path

import datasets
import torch
import transformers
from transformers.trainer_utils import get_last_checkpoint
from trl import SFTConfig, SFTTrainer

import spmd_compiler as spmd

STEPS = 8
CAPITALS = dict(France="Paris", Japan="Tokyo", Kenya="Nairobi", Peru="Lima", Norway="Oslo", Egypt="Cairo")
CAPITALS |= dict(Spain="Madrid", Canada="Ottawa")


def question(country):
    return [{"role": "user", "content": f"What is the capital of {country}?"}]


def conversations():
    """They teach a manner of answering, which the export then shows for another country."""
    answers = {country: [{"role": "assistant", "content": f"Arr, it be {city}!"}] for country, city in CAPITALS.items()}
    return datasets.Dataset.from_list([{"prompt": question(key), "completion": each} for key, each in answers.items()])


class Stop(transformers.TrainerCallback):
    def __init__(self, step):
        self.step = step

    def on_step_end(self, args, state, control, **_):
        if state.global_step >= self.step:
            control.should_save = control.should_training_stop = True


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--output", type=Path, required=True)
    parser.add_argument("--until", type=int, default=STEPS, help="the step at which to stop")
    parser.add_argument("--backend", default="spmd")
    options = parser.parse_args()

    has_gpu = torch.cuda.is_available()
    args = SFTConfig(
        output_dir=str(options.output),
        max_steps=STEPS,
        per_device_train_batch_size=2,
        learning_rate=1e-4,
        logging_steps=1,
        pad_to_multiple_of=64,
        activation_checkpointing=False,
        use_cpu=not has_gpu,
        bf16=has_gpu,
        torch_compile_backend=options.backend,
        disable_tqdm=True,
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    trainer = spmd.trainer(SFTTrainer)(model, args, train_dataset=conversations(), callbacks=[Stop(options.until)])
    trainer.accelerator.wait_for_everyone()
    trainer.train(resume_from_checkpoint=get_last_checkpoint(options.output))

    if trainer.state.global_step == STEPS:
        trainer.save_model(exported := str(options.output / "final"))
        if trainer.is_world_process_zero():
            chat = transformers.pipeline("text-generation", exported)
            answer = chat(question("Italy"), max_new_tokens=12, do_sample=False)[0]["generated_text"][-1]["content"]
            print(f"generated: {answer!r}")
    trainer.end()


if __name__ == "__main__":
    main()

"""The example and the code in the docs, under torchrun."""

import re
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import tokenizers
import torch
import transformers

from examples import journey
from spmd_compiler.base.profiles import PROFILES, find_profile
from tests import models

ROOT = Path(__file__).parents[1]
LAUNCHER = [sys.executable, "-m", "torch.distributed.run"]


def torchrun(*arguments, cwd=None):
    launcher = [*LAUNCHER, "--standalone", "--local-addr=127.0.0.1"]
    result = subprocess.run(
        [*launcher, "--nproc-per-node=2", *arguments], capture_output=True, text=True, timeout=600, cwd=cwd
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.mark.long
def test_finetune():
    output = torchrun(ROOT / "examples/finetune.py", "--backend=spmd_eager", "--steps=3")
    assert output.count("this rank holds 50.0%") == 2 and "all_gather over ranks" in output


def test_the_python_in_the_docs(tmp_path):
    pages = [
        ROOT / "README.md",
        *(ROOT / f"docs/{name}.md" for name in ("api", "extending", "planning", "jobs", "scale")),
    ]
    blocks = [block for page in pages for block in re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)]
    script = tmp_path / "docs.py"
    script.write_text("\n".join(blocks).replace('backend="spmd"', 'backend="spmd_eager"'))
    assert len(blocks) > 3 and "collectives" in torchrun(script, cwd=tmp_path)


def as_nodes(ranks_by_node, *arguments):
    """A torchrun for each node, on loopback. Returns the first node's output."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    common = [*LAUNCHER, f"--nnodes={len(ranks_by_node)}", "--master-addr=127.0.0.1", f"--master-port={port}"]
    nodes = [
        subprocess.Popen(
            [*common, f"--node-rank={node}", f"--nproc-per-node={ranks}", *arguments], stdout=subprocess.PIPE, text=True
        )
        for node, ranks in enumerate(ranks_by_node)
    ]
    try:
        outputs = [node.communicate(timeout=600)[0] for node in nodes]
    finally:
        for node in nodes:
            node.terminate()
    assert [node.returncode for node in nodes] == [0] * len(nodes)
    return outputs[0]


@pytest.mark.long
def test_the_journey_on_two_nodes_follows_one_device(tmp_path):
    model, _ = models.build("llama")
    words = dict.fromkeys(["<pad>", "<s>", "</s>", *journey.TEXT.split(), *map(str, range(models.VOCABULARY))])
    table = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: i for i, word in enumerate(words)}, "<pad>"))
    table.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=table)
    for each in (model, tokenizer):
        each.save_pretrained(tmp_path / "model")

    command = [journey.__file__, tmp_path / "model", f"--checkpoint={tmp_path}", "--backend=spmd_eager"]
    output = as_nodes([1, 1], *command, "--until=3") + as_nodes(
        [2, 1], *command, "--until=6", "--layout=tensor_parallel"
    )

    tokens, step = (
        torch.tensor(tokenizer(journey.TEXT).input_ids),
        journey.training_step(model, journey.new_optimizer(model)),
    )
    expected = [step(journey.batch_at(index, tokens)).item() for index in range(6)]
    assert list(map(float, re.findall(r"loss (\S+)", output))) == pytest.approx(expected, abs=5e-5)
    generated = model.generate(tokens[None, : journey.PROMPT], max_new_tokens=12, use_cache=True)
    assert output.splitlines()[-1] == f"generated: {tokenizer.decode(generated[0])!r}"


def test_calibration_writes_a_profile_that_loads(tmp_path):
    as_nodes(
        [1, 1], "--no-python", Path(sys.executable).with_name("spmd-compiler"), "calibrate", f"--out={tmp_path}/p.json"
    )
    profile = find_profile(tmp_path / "p.json", "cpu")
    assert profile.ranks_per_node == 1 and profile.between_nodes != PROFILES["cpu"].between_nodes

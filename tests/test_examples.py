"""The example and the code in the docs, under torchrun."""

import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]


def torchrun(*arguments):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    result = subprocess.run([*launcher, "--nproc-per-node=2", *arguments], capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def test_finetune():
    output = torchrun(ROOT / "examples/finetune.py", "--backend=spmd_eager", "--steps=3")
    assert output.count("this rank holds 50.0%") == 2 and "all_gather over ranks" in output


def test_the_python_in_the_docs(tmp_path):
    pages = [ROOT / "README.md", ROOT / "docs/api.md", ROOT / "docs/extending.md"]
    blocks = [block for page in pages for block in re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)]
    script = tmp_path / "docs.py"
    script.write_text("\n".join(blocks).replace('backend="spmd"', 'backend="spmd_eager"'))
    assert len(blocks) > 3 and "collectives" in torchrun(script)

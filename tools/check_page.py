"""Opens a report's page in Chromium, which must be on PATH, and checks that its charts have a size and fit.

python -m tools.check_page
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from torch import nn

import spmd_compiler as spmd

PROBE = """<script>
const sized = (kind) => [...document.querySelectorAll(kind)].some((e) => e.getBoundingClientRect().width > 5);
const fits = document.documentElement.scrollWidth <= innerWidth;
document.title = ["rect.compute", "rect.link", "polygon", "details .leaf", "td"].every(sized) && fits;
</script>"""
FLAGS = "--headless --disable-gpu --no-first-run --disable-background-networking --disable-component-update --dump-dom"


def main():
    model = nn.Sequential(nn.Linear(64, 256), nn.Linear(256, 64))
    page = spmd.plan(model, torch.ones(4096, 64), {"dp": 2}, hardware="cpu").report.html()
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "page.html")).write_text(page + PROBE)
        flags = [*FLAGS.split(), f"--user-data-dir={folder}/profile", *["--no-sandbox"] * (os.geteuid() == 0)]
        return "<title>true</title>" in subprocess.check_output(["chromium", *flags, path], text=True, timeout=120)


if __name__ == "__main__":
    sys.exit(0 if main() else "a chart has no size, or the page is too wide")

"""Lets a Hugging Face model return its routers' logits, its hidden states or its attention without a graph break.

When it is first asked for them, it hooks its layers under a lock, which Dynamo cannot trace.
"""

from typing import Any

from torch._dynamo.exc import RestartAnalysis

INSTALLER = "transformers.utils.output_capturing.maybe_install_capturing_hooks"


def install_hooks(tx: Any, installer: Any, model: Any) -> None:
    """On the real model. The trace starts again, since it may have seen the layers without them."""
    if not getattr(model, "_output_capturing_hooks_installed", False):
        installer(model)
        tx.output.root_tx.speculation_log.clear()
        raise RestartAnalysis(restart_reason="a model has hooked its layers")

"""Compares Hugging Face architectures with one device, in loss and gradients, under three layouts on two ranks.

python -m tools.sweep_models [--backend spmd] [NAME ...]
"""

import argparse
import sys

from tests import models, ranks


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", default=list(models.MODELS))
    parser.add_argument("--backend", default="spmd_eager")
    options = parser.parse_args()
    failed = set()
    for name in options.names:
        for layout in models.LAYOUTS:
            try:
                gathered = ranks.run((2,), models.check_model, name=name, layout=layout, backend=options.backend)[0]
                print(
                    f"{name}, {layout}: ok" + (f" (no rule for {', '.join(gathered)})" if gathered else ""), flush=True
                )
            except AssertionError as error:
                print(f"{name}, {layout}: FAILED\n{error}", flush=True)
                failed.add(name)
                break
    print(f"{len(options.names) - len(failed)} passed, {len(failed)} failed")
    sys.exit(bool(failed))


if __name__ == "__main__":
    main()

"""The `spillway-train` command."""

import os
import sys
from pathlib import Path
from typing import Any

import tyro

from store_server.protocol.errors import SpillwayError
from trainer.ppo.config import PpoConfig
from trainer.progress import format_return


def main() -> None:
    # JAX would take three quarters of the GPU at once, and leave no room for a second trainer.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    try:
        config = tyro.extras.subcommand_cli_from_dict({"ppo": PpoConfig}, prog="spillway-train")
        from trainer.ppo.run import train  # JAX takes seconds to load, which --help and mistakes should not wait for

        _print_summary(*train(config))
    except (SpillwayError, OSError) as error:
        sys.exit(f"spillway-train: {error}")
    except KeyboardInterrupt:
        print("spillway-train: interrupted", file=sys.stderr)
        sys.exit(130)


def _print_summary(summary: dict[str, Any], path: Path) -> None:
    lines = {"Summary": str(path)}
    if summary["steps_per_second"]:
        lines["Speed"] = f"{summary['steps_per_second']:,.0f} steps a second"
    lines["Return"] = f"{format_return(summary['final_return'])} (mean of up to 100 latest episodes)"
    if summary["dataset"]:
        lines["Compression"] = f"{summary['compression_ratio']:.1f}x, by the {summary['codec']} codec"
        lines["Zarr data"] = summary["zarr_path"]
    for label, text in lines.items():
        print(f"{label:<13}{text}")


if __name__ == "__main__":
    main()

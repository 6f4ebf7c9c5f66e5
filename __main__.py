"""The command line."""

import argparse
import sys
from collections.abc import Sequence

from .commands import generate, retrain


def main(arguments: Sequence[str] | None = None) -> None:
    """Run one command. A fault in what the user gave ends it with a message and status 2."""
    parser = argparse.ArgumentParser("ponderweaver", description="Controlled text-to-image.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    generate.add_commands(commands)
    retrain.add_commands(commands)
    options = parser.parse_args(arguments)
    try:
        options.run(options)
    except (ValueError, OSError, FloatingPointError) as error:
        print(f"ponderweaver: {error}", file=sys.stderr)
        sys.exit(2)


if __name__ == "__main__":
    main()

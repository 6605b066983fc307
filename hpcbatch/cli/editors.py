"""The commands that teach shells and editors about hpcbatch."""

import json
from collections.abc import Callable
from typing import Literal

from hpcbatch.cli.display import say


def completion(shell: Literal["bash", "zsh", "fish"], /) -> None:
    """Print the script that completes hpcbatch's commands and flags in your shell.

    In bash: source <(hpcbatch completion bash)

    Args:
        shell: Your shell.
    """
    from hpcbatch.cli import app

    say(app.generate_completion(shell=shell))


def schema() -> None:
    """Print the JSON Schema of the job file, for editors."""
    from hpcbatch.spec.reference import json_schema

    say(json.dumps(json_schema(), indent=2))


COMMANDS: tuple[Callable[..., None], ...] = (completion, schema)

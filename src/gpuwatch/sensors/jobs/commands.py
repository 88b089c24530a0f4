"""Finds a short name for a command line."""

import os
from collections.abc import Sequence

from gpuwatch.model.secrets import masked_words


def short_name(arguments: Sequence[str]) -> str:
    """The script or module that a command runs."""
    return _name_in(masked_words(arguments[:64]))


def _name_in(arguments: Sequence[str]) -> str:
    for before, argument in zip(("", *arguments), arguments, strict=False):
        if argument.partition("::")[0].endswith(".py"):
            return os.path.basename(argument.split()[-1] if before.endswith("c") else argument)
        if before == "-m" and not argument.startswith("torch.distributed"):
            return argument
    if len(arguments) > 1 and "python" in arguments[0] and not arguments[1].startswith("-"):
        return os.path.basename(arguments[1])
    return os.path.basename(arguments[0])[:60] if arguments else "?"

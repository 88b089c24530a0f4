"""Finds a short name for a command line."""

import os
from collections.abc import Sequence

from gpuwatch.model.secrets import masked_words

SHELLS = ("sh", "bash", "dash", "zsh", "ksh", "fish")


def short_name(arguments: Sequence[str]) -> str:
    """The script or module that a command runs."""
    return _name_in(masked_words(arguments[:64]))


def _name_in(arguments: Sequence[str]) -> str:
    for before, argument in zip(("", *arguments), arguments, strict=False):
        if argument.partition("::")[0].endswith(".py"):
            return os.path.basename(argument.split()[-1] if before.endswith("c") else argument)
        if before == "-m" and not argument.startswith("torch.distributed"):
            return argument
    program = os.path.basename(arguments[0]) if arguments else "?"
    takes_a_script = program in SHELLS or any("python" in word for word in arguments[:1])
    if len(arguments) > 1 and takes_a_script and not arguments[1].startswith("-"):
        return os.path.basename(arguments[1])
    return program[:60]

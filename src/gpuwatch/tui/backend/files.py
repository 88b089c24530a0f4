"""Saves a bug report."""

import itertools
import os
from pathlib import Path

from gpuwatch.model.errors import UserError


def save_markdown(stem: str, text: str) -> Path:
    """Writes `text` to a new file in the working directory, and returns its path.

    If the name is taken, a number is added to it, so no file is overwritten.
    """
    for number in itertools.count(1):
        name = f"{stem}.md" if number == 1 else f"{stem}-{number}.md"
        try:
            fd = os.open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)  # stacks are private
            with open(fd, "w", encoding="utf-8") as file:
                file.write(text)
            break
        except FileExistsError:
            continue
        except OSError as error:
            raise UserError(f"can't write {name} in this folder: {error.strerror}") from None
    return Path(name).absolute()

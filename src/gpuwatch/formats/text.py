"""The one place where a user's file becomes text."""

import codecs
import json
from collections.abc import Iterable, Iterator


def decode(head: bytes, blocks: Iterable[bytes], errors: str = "replace") -> Iterator[str]:
    """Decodes blocks of UTF-8, UTF-16 or UTF-32, with or without a BOM.

    The encoding is detected from `head`, which is a copy of the blocks' first bytes.
    """
    return codecs.iterdecode(blocks, json.detect_encoding(head), errors)

"""JSON from users' files."""

import json
import re
from itertools import accumulate
from typing import Any

MOST_BYTES = 100_000_000  # as in the safetensors library
MOST_DEPTH = 100


def parse_json(data: bytes | str) -> Any:
    """Deep nesting is refused first, as parsing or printing it would overflow the stack."""
    if len(data) > MOST_BYTES:
        raise ValueError("its JSON is past the limit of 100 MB")
    text = data if isinstance(data, str) else data.decode(json.detect_encoding(data))
    without_escapes = text.replace("\\\\", "").replace('\\"', "")
    brackets = re.sub(r'"[^"]*+"?|[^"\[\]{}]++', "", without_escapes)
    depths = accumulate(1 if bracket in "[{" else -1 for bracket in brackets)
    if any(depth > MOST_DEPTH for depth in depths):
        raise ValueError(f"its JSON is nested more than {MOST_DEPTH} deep")
    return json.loads(text)

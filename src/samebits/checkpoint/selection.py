"""Which weights are left as they are, whatever the format."""

import fnmatch
import re
import shlex
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from samebits.files.stored import Stored, TensorFile

# The last part of a name, as quantizers call their parameters: beside codes, and anywhere.
_GRID_BESIDE_CODES = re.compile(
    r"scale|zero|absmax|amax|biases|offset|shift|codebook|quant|(^|_)(min|max|lut)s?$", re.I
)
_GRID = re.compile(r"weight_(global_)?scale|weight_zero_point|scale_inv$")


def ignoring(name: str) -> str:
    """The option that leaves one tensor as it is."""
    return f"--ignore {shlex.quote(name)}"


class Selection:
    """Leaves out what the user ignores, and the grids of weights that are already quantized."""

    def __init__(self, shards: Sequence[TensorFile], root: Path, patterns: Iterable[str]) -> None:
        self.ignored: list[str] = []
        self.kept_grids: list[str] = []
        self._left: set[tuple[Path, str]] = set()
        matchers = {pattern: matcher(pattern) for pattern in patterns}
        matched = set()
        # A scale may be in another shard than its codes.
        with_codes = {
            (shard.path.parent, owner)
            for shard in shards
            for name, stored in shard.tensors.items()
            if _may_be_codes(stored)
            for owner in (name, name.rpartition(".")[0])
        }
        for shard in shards:
            folders = shard.path.relative_to(root).parts[:-1]
            for name, stored in shard.tensors.items():
                full_name, (owner, _, last) = "/".join((*folders, name)), name.rpartition(".")
                hits = {own for own, match in matchers.items() if match(name) or match(full_name)}
                matched |= hits
                grid = _GRID_BESIDE_CODES if (shard.path.parent, owner) in with_codes else _GRID
                if stored.is_weight and (hits or grid.search(last)):
                    (self.ignored if hits else self.kept_grids).append(full_name)
                    self._left.add((shard.path, name))
        self.unmatched = [pattern for pattern in matchers if pattern not in matched]

    def takes(self, shard: TensorFile, name: str) -> bool:
        return shard.tensors[name].is_weight and (shard.path, name) not in self._left


def _may_be_codes(stored: Stored) -> bool:
    return bool(stored.shape) and not stored.is_float and stored.type_name not in ("BOOL", "I64")


def matcher(pattern: str, option: str = "--ignore") -> Callable[[str], object]:
    """A shell pattern matches whole parts of a name, so layers.1 does not take layers.10."""
    if not isinstance(pattern, str):
        raise TypeError(f"{option[2:]} must hold strings, not {type(pattern).__name__}.")
    if not pattern.startswith("re:"):
        parts = re.compile(fnmatch.translate(f"*[./]{pattern.strip('./')}[./]*"))
        return lambda name: name == pattern or parts.match(f".{name}.")
    try:
        return re.compile(pattern.removeprefix("re:")).match
    except (re.error, OverflowError, RecursionError) as error:
        raise ValueError(
            f"{option} {shlex.quote(pattern)} is no regular expression: {error}."
        ) from None

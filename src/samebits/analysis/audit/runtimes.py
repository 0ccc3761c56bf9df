"""A model's real runtime, in each of its settings, behind a child process."""

import pickle
import signal
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from samebits.analysis.audit import child
from samebits.formats import Int
from samebits.models.feeds import Feed
from samebits.models.model import Model

OPTIMISED, UNOPTIMISED = "ONNX Runtime", "ONNX Runtime, unoptimised"


class Runtime:
    """`setting` is one of those two, or the dialect of one of LiteRT's kernel sets."""

    def __init__(self, model: Model, setting: str, watched: Sequence[str]) -> None:
        self.model, self.watched = model, watched
        self.setting, self.name = (
            setting,
            f"LiteRT ({setting})" if setting in child.RESOLVERS else setting,
        )
        self._runs: list[int] = []
        self._process = subprocess.Popen(
            [sys.executable, "-P", child.__file__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
        )

    def ask(self, target: str | int, *arguments: object) -> Any:
        requests, answers = self._process.stdin, self._process.stdout
        assert requests
        assert answers
        try:
            pickle.dump((target, arguments), requests, pickle.HIGHEST_PROTOCOL)
            requests.flush()
            answer = pickle.load(answers)
        except (EOFError, OSError, pickle.UnpicklingError):
            status = self._process.wait()
            cause = signal.strsignal(-status) if status < 0 else f"exit status {status}"
            raise ValueError(f"{self.name} crashed on it ({cause}).") from None
        if isinstance(answer, ImportError):
            raise ValueError(f"it needs {answer.name}. Install samebits with its 'audit' extra.")
        if isinstance(answer, ValueError):
            raise ValueError(f"{self.name} refuses it: {answer}")
        return answer

    def run(self, feed: Feed) -> tuple[child.Tensors, child.Tensors]:
        """The outputs of the model as it is, and the tensors of one in which they are outputs."""
        outputs = list(self.model.outputs)
        if not self._runs:
            self._runs = [
                self._load(outputs),
                self._load([*dict.fromkeys([*outputs, *self.watched])]),
            ]
        return self.ask(self._runs[0], feed), self.ask(self._runs[1], feed)

    def _load(self, wanted: list[str]) -> int:
        graph, path = self.model.graph, str(self.model.path.absolute())
        if self.setting in child.RESOLVERS:
            expose = len(wanted) > len(graph.outputs)
            return int(self.ask("litert", path, self.setting, graph.indexes, wanted, expose))
        codings = {port.name: port.coding for node in graph.nodes for port in node.outputs}
        narrow = [
            name for name in wanted if (own := codings.get(name)) and Int.of(own.dtype).bits < 8
        ]
        is_optimised = self.setting == OPTIMISED
        unsigned = graph.unsigned if is_optimised else ()
        return int(self.ask("onnxruntime", path, is_optimised, wanted, narrow, unsigned))

    def close(self) -> None:
        self._process.kill()
        with suppress(OSError), self._process:
            pass

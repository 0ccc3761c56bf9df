"""Small GGUF models and importance matrices, for every rule of llama-quantize's mix.

Only the length of a row matters to it, so each matrix has a few.
"""

import struct
from pathlib import Path
from typing import NamedTuple

import gguf
import numpy as np

from samebits.checkpoint.gguf_mix import ARCHITECTURES, GGUF_SCHEMES
from tests.support.blocks import Draws

ATTENTION = ("attn_q", "attn_k", "attn_v", "attn_output")
# What some of the architectures need to be loaded at all.
COUNTS = {
    "expert_feed_forward_length interleave_moe_layer_step attention.sliding_window": 1,
    "ssm.conv_kernel ssm.inner_size ssm.state_size ssm.time_step_rank ssm.group_count": 4,
    "attention.key_length_swa attention.value_length_swa embedding_length_per_layer_input": 32,
    "context_length embedding_length": 256,
}


class Model(NamedTuple):
    architecture: str = "llama"
    layers: int = 3
    type: str = "F16"
    width: int = 256
    hidden: int = 512
    value_heads: int = 2  # for 8 heads
    experts: int = 0
    tied: bool = False
    attention: tuple = ATTENTION
    others: tuple = ()  # more matrices in each layer
    imatrix: str | None = None  # its format
    parts: int = 1
    schemes: tuple = GGUF_SCHEMES

    def shapes(self):
        stack = (self.experts,) * bool(self.experts)
        yield "token_embd", (5, self.width)
        for layer in reversed(range(self.layers)):
            own = dict.fromkeys((*self.attention, *self.others), (2, self.width))
            own |= {"attn_norm": (self.width,), "attn_k_norm": (2, 32)}
            own[f"ffn_up{'_exps' * bool(stack)}"] = (*stack, 2, self.width)
            own[f"ffn_down{'_exps' * bool(stack)}"] = (*stack, 2, self.hidden)
            if self.experts:
                own |= {"ffn_gate_inp": (self.experts, self.width), "ffn_down_shexp": (2, 256)}
                own["ffn_gate_inp_shexp"] = (1, self.width)
            yield from ((f"blk.{layer}.{name}", shape) for name, shape in own.items())
        yield from [("output", (5, self.width))] * (not self.tied)
        yield from [("per_layer_token_embd", (3, 512))] * (self.architecture == "gemma3n")

    def write(self, folder, seed=0, change=lambda name, values: values):
        """Gives the path of the model, and the name there of its importance matrix, if any."""
        shapes, draws = dict(self.shapes()), Draws(seed)
        most = -(-(len(shapes) + 1) // self.parts) * (self.parts > 1)
        writer = gguf.GGUFWriter(Path(folder, "in.gguf"), self.architecture, split_max_tensors=most)
        self.describe(writer)
        writer.add_tensor("blk.0.attn_q.bias", draws.bell(2, 32))
        for name, shape in shapes.items():
            type = gguf.GGMLQuantizationType[self.type if len(shape) > 1 else "F32"]
            values = change(name, draws.bell(*shape) / 32)
            writer.add_tensor(f"{name}.weight", gguf.quantize(values, type), raw_dtype=type)
        finish(writer)
        if self.imatrix:
            WRITERS[self.imatrix](Path(folder, "imatrix"), importance_for(shapes, draws))
        return min(Path(folder).glob("in*.gguf")), self.imatrix and "./imatrix"

    def describe(self, writer):
        writer.add_file_type(1)
        writer.add_block_count(self.layers)
        writer.add_head_count(8)
        writer.add_head_count_kv(
            [self.value_heads] * self.layers if self.tied else self.value_heads
        )
        writer.add_layer_norm_rms_eps(1e-5)
        writer.add_rope_dimension_sections([4] * 4)
        writer.add_token_list(["a", "", "é\n", "cut\0here", "\0"])
        writer.add_token_scores([0.5] * 5)
        if self.architecture == "gemma4":
            writer.add_sliding_window_pattern([True] * self.layers)
        if self.experts:
            writer.add_expert_count(self.experts)
            writer.add_expert_used_count(2)
        for keys, count in COUNTS.items():
            for key in keys.split():
                writer.add_uint32(f"{self.architecture}.{key}", count)


def finish(writer):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def importance_for(shapes, draws):
    """Sums and counts. Some tensors have none, some experts went unused, and some sums are 0."""
    entries = {"token_embd.weight": (np.ones((1, 7), np.float32), np.float32([[1]]))}
    for number, (name, shape) in enumerate(shapes.items()):
        if len(shape) > 1 and number % 7:
            rows = shape[0] if len(shape) == 3 else 1
            used = draws.whole(0, 5, rows, shape[-1]) * (number % 11 > 0)
            sums, counts = draws.bell(rows, shape[-1]) ** 2 * used, draws.whole(0, 6, rows, 1)
            entries[f"{name}.weight"] = np.float32(sums), np.float32(counts)
    return entries


def write_imatrix(path, entries):
    writer = gguf.GGUFWriter(path, "imatrix")
    writer.add_array("imatrix.datasets", ["texts/" + "é" * 70, "second"])
    writer.add_uint32("imatrix.chunk_count", 9)
    writer.add_uint32("imatrix.chunk_size", 512)
    for name, (sums, counts) in entries.items():
        writer.add_tensor(f"{name}.in_sum2", sums)
        writer.add_tensor(f"{name}.counts", counts)
    finish(writer)


def write_older_imatrix(path, entries, ending=b"\3\0\0\0\4\0\0\0wiki"):
    data = struct.pack("<i", len(entries))
    for name, (sums, counts) in entries.items():
        layout = f"<i{len(name)}sii"
        data += struct.pack(layout, len(name), name.encode(), int(counts[0, 0]), sums.size)
        data += sums.tobytes()
    path.write_bytes(data + ending)


WRITERS = {
    "gguf": write_imatrix,
    "older": write_older_imatrix,
    "oldest": lambda path, entries: write_older_imatrix(path, entries, b""),
}
_FEW = ("Q3_K_S", "Q4_K_M")
MODELS = {
    "dense": Model(layers=17),
    "no grouped heads": Model(value_heads=8, schemes=("Q2_K",)),
    "tied": Model("gemma2", tied=True),
    "float32": Model("qwen3", type="F32", schemes=_FEW),
    "bfloat16": Model("gemma3", type="BF16", schemes=_FEW),
    "odd widths": Model("qwen2", 9, width=96, hidden=288, tied=True),
    "no blocks fit": Model(type="F32", hidden=100, schemes=_FEW),
    "8 experts": Model(experts=8),
    "4 experts": Model("qwen2moe", 9, experts=4),
    "80 layers": Model(layers=80, attention=("attn_v",)),
    "80 layers, no grouped heads": Model(layers=80, value_heads=8, schemes=_FEW[:1]),
    "fused attention": Model("qwen3next", 9, attention=("attn_qkv",), others=("ssm_conv1d",)),
    "per layer": Model("gemma3n", tied=True, others=("altup_router", "laurel_l", "proj")),
    "split": Model(parts=3, schemes=_FEW),
    "importance": Model(layers=9, imatrix="gguf"),
    "importance for experts": Model("qwen3moe", experts=3, hidden=288, imatrix="gguf"),
    "older importance": Model(experts=2, imatrix="older", schemes=_FEW),
    "oldest importance": Model(imatrix="oldest", schemes=_FEW),
} | {
    name: Model(name, 80, experts=16 * (name == "llama4"), attention=("attn_v",), schemes=_FEW[1:])
    for name in ARCHITECTURES[1:]
}

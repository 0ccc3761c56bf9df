"""Quantization-aware training in PyTorch, against ONNX Runtime's arithmetic."""

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.ao import quantization

import samebits.torch

torch.manual_seed(0)
pixels, digits = load_digits(return_X_y=True)
x, y = torch.tensor(pixels / 16, dtype=torch.float32), torch.tensor(digits)

model = nn.Sequential(quantization.QuantStub(), nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 10))
model.qconfig = quantization.get_default_qat_qconfig()
model = quantization.prepare_qat(model)
samebits.torch.swap(model, "onnxruntime")  # the one new line

optimizer = torch.optim.Adam(model.parameters(), 0.01)
for _ in range(100):
    optimizer.zero_grad()
    nn.functional.cross_entropy(model(x), y).backward()
    optimizer.step()
print(f"accuracy {(model(x).argmax(1) == y).float().mean():.2f}")

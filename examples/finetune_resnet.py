"""Fine-tune the last stage of a pretrained ResNet-50, which has BatchNorm, on handwritten digits.

pip install transformers
python examples/finetune_resnet.py
"""

from typing import Any

import torch
from sklearn.datasets import load_digits
from torch.nn.functional import cross_entropy, interpolate
from transformers import AutoModelForImageClassification

import psgd

torch.manual_seed(0)
pixels, digits = load_digits(return_X_y=True)
images = interpolate(torch.tensor(pixels / 8 - 1).float().view(-1, 1, 8, 8), 64, mode="bilinear").repeat(1, 3, 1, 1)
labels = torch.tensor(digits)

model = AutoModelForImageClassification.from_pretrained(
    "microsoft/resnet-50", num_labels=10, ignore_mismatched_sizes=True
)
# Frozen parameters never travel. Their BatchNorm statistics still adapt to the new images.
model.requires_grad_(False)
for part in (model.resnet.encoder.stages[-1], model.classifier):
    part.requires_grad_(True)


def accuracy(output: Any, target: torch.Tensor) -> torch.Tensor:
    return (output.logits.argmax(1) == target).float().mean()


problem = psgd.TorchProblem(
    model,
    lambda output, target: cross_entropy(output.logits, target),
    (images[:1500], labels[:1500]),
    (images[1500:], labels[1500:]),
    metrics={"accuracy": accuracy},
)
run = psgd.train(problem, workers=2, epochs=2, optimizer="adamw", lr=0.001, eval_samples=64)

if run.is_main:
    print(run.metrics[["epoch", "loss", "test_accuracy"]])

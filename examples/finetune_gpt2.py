"""Fine-tune distilgpt2, which has tied weights and dict batches, on a text file.

pip install transformers
python examples/finetune_gpt2.py TEXT_FILE
"""

import sys
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import psgd

NAME, LENGTH = "distilbert/distilgpt2", 64

tokenizer, model = AutoTokenizer.from_pretrained(NAME), AutoModelForCausalLM.from_pretrained(NAME)
tokens = torch.tensor(tokenizer(Path(sys.argv[1]).read_text(), verbose=False).input_ids)
pieces = [{"input_ids": piece, "labels": piece} for piece in tokens.unfold(0, LENGTH, LENGTH)]

problem = psgd.TorchProblem(
    model,
    train_data=[piece for place, piece in enumerate(pieces) if place % 10],
    test_data=pieces[::10],
    compute_loss=lambda model, batch: model(**batch).loss,
)
run = psgd.train(
    problem, workers=2, epochs=1, batch_size=4, optimizer="adamw", lr=1e-4, clip_grad_norm=1, eval_samples=8
)

if run.is_main:
    print(run.metrics[["version", "loss", "test_loss"]])
    model.save_pretrained(run.path / "pretrained")

import torch
from torch import nn
from torch.utils.data import Dataset, TensorDataset

import psgd

DEVICES = ["cpu", *["cuda"] * torch.cuda.is_available()]


def blobs(count, dtype=torch.float32, seed=0):
    """Images of mean 5 in three classes, each with its own brighter row."""
    generator = torch.Generator().manual_seed(seed)
    labels = torch.arange(count) % 3
    images = 5 + torch.randn(count, 2, 4, 4, generator=generator)
    images[torch.arange(count), :, labels] += 1.5
    images -= 1.5 / 4
    return TensorDataset(images.to(dtype), labels)


def small_cnn(dropout=0.2, seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(
        nn.BatchNorm2d(2), nn.Conv2d(2, 4, 3, padding=1), nn.ReLU(), nn.Dropout(dropout), nn.Flatten(), nn.Linear(64, 3)
    )


class OneAtATime(Dataset):
    def __init__(self, data, augment=lambda image: image):
        self.data, self.augment = data, augment

    def __len__(self):
        return len(self.data)

    def __getitem__(self, row):
        image, label = self.data[row]
        return self.augment(image), label


def plain_loop(
    model, data, optimizer, steps, batch_size=8, after_step=lambda step: None, loss=nn.functional.cross_entropy
):
    """The batches of `--sampling ig`."""
    for step in range(steps):
        start = step * batch_size % len(data)
        inputs, targets = data[start : start + batch_size]
        optimizer.zero_grad()
        loss(model(inputs), targets).backward()
        optimizer.step()
        after_step(step)


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.norms = nn.Sequential(
            nn.InstanceNorm2d(2, track_running_stats=True), nn.BatchNorm2d(2, momentum=None), nn.BatchNorm2d(2)
        )
        self.head = torch.compile(nn.Linear(32, 3), backend="eager")
        for name in ("steps", "index", "rare"):
            self.register_buffer(name, torch.tensor(0, dtype=torch.int16 if name == "rare" else torch.int64))

    def forward(self, images):
        if self.training:
            self.steps += 1
            self.index.copy_((self.index + 1) % 5)
            self.rare += int(images[0, 0, 0, 0] > 5)
        return self.head(self.norms(images).flatten(1))


def stateful_problem():
    """The problem of the run folders in tests/data, which must stay as it is."""
    torch.manual_seed(0)
    return psgd.TorchProblem(Stateful(), nn.CrossEntropyLoss(ignore_index=0), blobs(96))


class Shop(nn.Module):
    """Two tables, one of them looked up twice and padded, beside dense layers."""

    def __init__(self, rows=40):
        super().__init__()
        torch.manual_seed(0)
        self.items = nn.Embedding(rows, 4, padding_idx=-1, sparse=True)
        self.tags = nn.EmbeddingBag(30, 3, mode="sum", padding_idx=2, sparse=True)
        self.head = nn.Linear(11, 3)

    def forward(self, ids):
        seen = self.items(ids[:, 1:4])
        seen += 1
        tags, offsets = ids[:, 4:].reshape(-1).int() % 30, torch.arange(len(ids), dtype=torch.int32) * 2
        bags = self.tags(tags, offsets, per_sample_weights=(1 + tags % 3).to(self.tags.weight.dtype))
        return self.head(torch.cat([self.items(ids[:, 0]), seen.mean(1), bags], 1))


def shop_problem(rows=40, model=None):
    ids = rows - 1 - torch.randint(40, (96, 6), generator=torch.Generator().manual_seed(0))
    return psgd.TorchProblem(
        model or Shop(rows), nn.CrossEntropyLoss(), (ids, ids[:, 0] % 3), (ids[:9], ids[:9, 0] % 3)
    )


def sparse_and_dense(parameters):
    return [torch.optim.SparseAdam(parameters[:2], 0.05), torch.optim.AdamW(parameters[2:], 0.02)]

import torch
from torch import nn
from torch.utils.data import Dataset, TensorDataset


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

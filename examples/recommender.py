"""A recommender with two sparse tables and a dense head, on generated ratings. Only a batch's rows travel.

python examples/recommender.py
"""

import torch
from torch import nn

import psgd

USERS, ITEMS, RATINGS = 5000, 1000, 300_000


class Recommender(nn.Module):
    def __init__(self, width: int = 16) -> None:
        super().__init__()
        self.users, self.items = nn.Embedding(USERS, width, sparse=True), nn.Embedding(ITEMS, width, sparse=True)
        for table in (self.users, self.items):
            nn.init.normal_(table.weight, std=0.1)
        self.head = nn.Sequential(nn.Linear(3 * width, 32), nn.ReLU(), nn.Linear(32, 1))

    def forward(self, users: torch.Tensor, items: torch.Tensor) -> torch.Tensor:
        user, item = self.users(users), self.items(items)
        return self.head(torch.cat([user, item, user * item], 1)).squeeze(1)


torch.manual_seed(0)
users, items = torch.randint(USERS, (RATINGS,)), torch.randint(ITEMS, (RATINGS,))
tastes, traits = torch.randn(USERS, 3), torch.randn(ITEMS, 3)
ratings = 3 + 0.5 * (tastes[users] * traits[items]).sum(1) + 0.5 * traits[items, 0] + 0.2 * torch.randn(RATINGS)
train, test = ((users[rows], items[rows], ratings[rows]) for rows in (slice(10_000, None), slice(10_000)))

model = Recommender()
optimizers = [
    torch.optim.SparseAdam([model.users.weight, model.items.weight], lr=0.02),
    torch.optim.Adam(model.head.parameters(), lr=0.005),
]
problem = psgd.TorchProblem(model, nn.MSELoss(), train, test)
run = psgd.train(problem, optimizer=optimizers, workers=2, batch_size=512, epochs=4)
if run.is_main:
    print(f"squared error: {run.summary['test_loss']:.3f}, against {ratings.var():.3f} for the mean rating")

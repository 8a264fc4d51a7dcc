"""The names that the manual's snippets take for granted."""

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import steptop  # noqa: F401

torch.set_num_threads(1)
device = torch.device("cpu")
dataset = TensorDataset(torch.randn(64, 8), torch.randint(4, (64,)))
loader = DataLoader(dataset, batch_size=8)
model = nn.Linear(8, 4)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
criterion = loss_fn = nn.CrossEntropyLoss()


def train_step(batch):
    inputs, labels = batch
    criterion(model(inputs), labels).backward()
    optimizer.step()
    optimizer.zero_grad()


def train():
    for batch in loader:
        train_step(batch)

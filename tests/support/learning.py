"""A small task that learns its vocabulary and a mean, and then counts its own decisions."""

from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F

import hushgrad as hg
from hushgrad.mechanism import Tokens


@dataclass
class Vocabulary:
    words: np.ndarray
    numbers: torch.Tensor
    thresholds: bool = True
    asked: list = field(default_factory=list)

    def share(self, size, deviation):
        return 0.2

    def learn(self, queries):
        names, codes = np.unique(self.words, return_inverse=True)
        (found,) = queries.histograms([Tokens(codes, names.__getitem__)], share=0.15)
        mean = queries.sum(self.numbers, bound=5, share=queries.left) / queries.size
        self.asked.append(mean)
        return {"words": list(found), "mean": mean.float()}

    def apply(self, task, learned):
        def encoded(data):
            words, numbers, labels = data
            known = torch.tensor([int(word[1:]) for word in learned["words"]])
            return torch.cat([(words[:, None] == known).float(), numbers - learned["mean"]], 1), labels

        return replace(
            task,
            model=lambda: nn.Linear(len(learned["words"]) + 2, 2),
            data=encoded(task.data),
            test=task.test and encoded(task.test),
            description={"words": learned["words"], "mean": learned["mean"].tolist()},
        )


@dataclass
class Decisions:
    asked: list = field(default_factory=list)

    def share(self, size, deviation):
        return 0.05

    def finish(self, queries, task, model):
        self.asked.append(task.test)
        return {"decisions": queries.counts(model(task.data[0]).argmax(1), 2, share=queries.left).tolist()}


def loss(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1], reduction="none")


def rows(count, seed):
    generator = torch.Generator().manual_seed(seed)
    words, numbers = torch.randint(3, (count,), generator=generator), torch.randn(count, 2, generator=generator) + 1
    return words, numbers, ((words == 1) | (numbers[:, 0] > 2)).long()


def learning_task(count=1200, seed=0, vocabulary=Vocabulary, **changes):
    data = rows(count, seed)
    data[0][0] = 777
    return hg.Task(
        lambda: nn.Linear(5, 2),
        lambda parameters: torch.optim.SGD(parameters, lr=1.0),
        data,
        loss,
        **{
            "test": rows(300, seed + 1),
            "recipe": hg.Recipe(epochs=3, batch_size=300),
            "preprocessing": vocabulary(np.array([f"w{word}" for word in data[0].tolist()]), data[1]),
            "finishing": Decisions(),
            **changes,
        },
    )

"""Train a Wasserstein GAN with a gradient penalty under differential privacy, on SYNTHETIC points.

Only the critic sees the records, so only its steps are private. The generator learns from the critic alone, and the
same guarantee covers it and all that it generates.
"""

import torch
from torch import nn

import hushgrad as hg

LATENT_SIZE = 8
CRITIC_STEPS = 5
PENALTY = 1.0


def network(inputs, outputs):
    return nn.Sequential(
        nn.Linear(inputs, 32), nn.LeakyReLU(0.2), nn.Linear(32, 32), nn.LeakyReLU(0.2), nn.Linear(32, outputs)
    )


def train(records, *, epsilon=3, steps=1500):
    """Return a generator of points like `records`, and the private run of its critic."""
    generator = network(LATENT_SIZE, records.shape[1])
    critic = network(records.shape[1], 1)

    def critic_loss(critic, real):
        # Each record is paired with one generated point, and their terms are clipped together.
        with torch.no_grad():
            fake = generator(torch.randn(len(real), LATENT_SIZE))
        between = torch.lerp(real, fake, torch.rand(len(real), 1)).requires_grad_()
        (slope,) = torch.autograd.grad(critic(between).sum(), between, create_graph=True)
        return (critic(fake) - critic(real))[:, 0] + PENALTY * (slope.norm(dim=1) - 1).relu().square()

    critic_optimizer = torch.optim.Adam(critic.parameters(), lr=0.005, betas=(0.5, 0.9))
    generator_optimizer = torch.optim.Adam(generator.parameters(), lr=0.003, betas=(0.5, 0.9))
    schedule = torch.optim.lr_scheduler.LinearLR(generator_optimizer, 1, 0, steps // CRITIC_STEPS)
    run = hg.PrivateTraining(
        critic, critic_optimizer, records, critic_loss, epsilon=epsilon, steps=steps, batch_size=256
    )
    for step in run:
        if step.index % CRITIC_STEPS == CRITIC_STEPS - 1:
            generator_optimizer.zero_grad()
            score = critic(generator(torch.randn(256, LATENT_SIZE))).mean()
            (-score).backward(inputs=list(generator.parameters()))
            generator_optimizer.step()
            schedule.step()
    return generator, run


def made_up_points(count=20_000):
    return torch.randn(count, 2) * torch.tensor([1.0, 0.3]) + torch.tensor([2.0, -1.0])


if __name__ == "__main__":
    generator, run = train(made_up_points())
    with torch.no_grad():
        points = generator(torch.randn(10_000, LATENT_SIZE))
    print("Mean:", points.mean(0).tolist(), "Standard deviation:", points.std(0).tolist())
    print(run.guarantee)

"""Private training under a Lightning `Trainer`: copy this module, and change `configure_optimizers`.

Lightning keeps its callbacks, loggers and checkpoints. It counts empty batches while Hushgrad
draws the real ones. With manual optimisation, Lightning itself refuses `accumulate_grad_batches`
and `gradient_clip_val`: use `batch_size` and `clip`.
"""

import math

import lightning
import torch
import torch.nn.functional as F

import hushgrad as hg


class PrivateModule(lightning.LightningModule):
    def __init__(self, model, data, loss, *, size, batch_size, **privacy):
        super().__init__()
        self.automatic_optimization = False
        self.model = model
        self.steps_per_epoch = math.ceil(size / batch_size)
        self.arguments = {"data": data, "loss": loss, "batch_size": batch_size, **privacy}
        self.run = None

    def configure_optimizers(self):
        return torch.optim.SGD(self.model.parameters(), lr=0.5)

    def train_dataloader(self):
        return range(self.steps_per_epoch)

    def on_train_start(self):
        trainer = self.trainer
        for name, breaks_the_guarantee in {
            "more than one device": trainer.world_size > 1,
            "precision='16-mixed'": trainer.precision == "16-mixed",
            "ckpt_path": trainer.ckpt_path is not None,
            "a train dataloader": not isinstance(trainer.train_dataloader, range),
            "a second fit": self.run is not None,
        }.items():
            if breaks_the_guarantee:
                raise hg.SettingError(f"{name} would break the privacy guarantee. Leave it out.")
        steps = trainer.estimated_stepping_batches
        self.run = hg.PrivateTraining(self.model, self.optimizers(), steps=steps, **self.arguments)
        self.steps = iter(self.run)

    def training_step(self, _):
        # Log `metrics`, never `internal`: exact losses are not covered by the guarantee.
        self.log("epsilon_spent", next(self.steps).spent)


def loss(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1], reduction="none")


if __name__ == "__main__":
    x = torch.randn(2000, 10)
    module = PrivateModule(
        torch.nn.Linear(10, 2), (x, (x[:, 0] > 0).long()), loss, size=2000, batch_size=200, epsilon=3
    )
    lightning.Trainer(max_epochs=5, devices=1, logger=False, enable_checkpointing=False).fit(module)
    print(module.run.guarantee)

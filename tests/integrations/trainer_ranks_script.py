"""What each rank runs under torchrun in `test_trainer.py`: one step, a stop, and the rest of a resumed run."""

import sys

import torch
import transformers as hf

from hushgrad.huggingface import PrivateTrainer

RECORDS = [{"x": [float(i), 1.0], "labels": float(i % 3), "user": i % 4} for i in range(12)]


class Line(torch.nn.Linear):
    def __init__(self):
        super().__init__(2, 1, bias=False)
        torch.nn.init.zeros_(self.weight)

    def forward(self, x, labels):
        return {"loss": (super().forward(x)[:, 0] - labels).square().mean()}


class StopEarly(hf.TrainerCallback):
    def on_step_end(self, args, state, control, **kwargs):
        control.should_training_stop = True


def trainer(folder, **settings):
    arguments = {"per_device_train_batch_size": 2, "max_steps": 3, "save_steps": 1, "use_cpu": True}
    arguments |= {"optim": "sgd", "learning_rate": 0.1, "lr_scheduler_type": "constant", "disable_tqdm": True}
    args = hf.TrainingArguments(folder, report_to=[], **arguments)
    return PrivateTrainer(Line(), args, train_dataset=RECORDS, units="user", noise_multiplier=1e-7, **settings)


if __name__ == "__main__":
    trainer(sys.argv[1], callbacks=[StopEarly()]).train()
    resumed = trainer(sys.argv[1])
    resumed.train(resume_from_checkpoint=True)
    torch.save((resumed.model.weight, resumed.run.batch_size), f"{sys.argv[1]}/{resumed.args.process_index}.pt")

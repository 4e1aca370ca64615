"""Whole LoRA runs on texts of varied length through each interface, beside the ordinary `Trainer` and Opacus.

python benchmarks/speed/fine_tuning.py [--model distilbert/distilgpt2] [--texts 256] [--batch-size 32]

Each arm is a process of its own that loads the model, tokenises the texts, trains one epoch and saves the adapter.
Lengths are log-normal with a median of 20 words. Private batches are random in size, so a short run's time varies.
"""

import argparse
import json
import random
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

WORDS = "the patient has had a mild pain in her left arm for two days and was sent home with no change".split()  # noqa: SIM905
RATE = 1e-3


def write_texts(file, count):
    draws = random.Random(0)
    lengths = (min(120, 2 + round(draws.lognormvariate(2.9, 0.7))) for _ in range(count))
    file.write_text("".join(json.dumps({"text": " ".join(draws.choices(WORDS, k=n))}) + "\n" for n in lengths))


def load(options):
    """Return the model with the command line's adapters, the tokenised texts, and a collator that pads them."""
    import transformers

    from hushgrad.pretrained.base import BaseModel
    from hushgrad.pretrained.language_model import ModelFactory

    base = BaseModel.find(options.model)
    tokenizer = base.tokenizer()
    tokenizer.pad_token = tokenizer.eos_token
    texts = [json.loads(line)["text"] + tokenizer.eos_token for line in options.file.read_text().splitlines()]
    records = [{"input_ids": ids, "labels": ids} for ids in tokenizer(texts)["input_ids"]]
    model = ModelFactory(base, "lora")()
    # The command line trains without dropout, and the trainers would turn it on.
    model.train = lambda mode=True: model
    return model, records, transformers.DataCollatorForSeq2Seq(tokenizer)


def with_trainer(options, kind, **privacy):
    import transformers

    model, records, collator = load(options)
    arguments = transformers.TrainingArguments(
        options.out,
        per_device_train_batch_size=options.batch_size,
        num_train_epochs=1,
        learning_rate=RATE,
        save_strategy="no",
        report_to=[],
    )
    trainer = kind(model, arguments, collator, records, **privacy)
    trainer.train()
    trainer.save_model()


def trainer(options):
    import transformers

    with_trainer(options, transformers.Trainer)


def private_trainer(options):
    from hushgrad.huggingface import PrivateTrainer

    with_trainer(options, PrivateTrainer, epsilon=8)


def private_training(options):
    import torch

    import hushgrad as hg

    model, records, _ = load(options)
    data = hg.pad_to_buckets(records, lengths=(16, 24, 32, 48, 64, 96, 256), fill={"input_ids": 0, "labels": -100})
    optimizer = torch.optim.Adam([weight for weight in model.parameters() if weight.requires_grad], RATE)
    settings = {"epsilon": 8, "epochs": 1, "batch_size": options.batch_size}
    run = hg.PrivateTraining(model, optimizer, data, lambda model, batch: model(**batch).loss, **settings)
    run.fit().release(options.out)


def command_line(options):
    from hushgrad.cli import main

    source = [str(options.file), "--text", "text", "--unit", "row", "--holdout", "0", "--model", options.model]
    settings = ["--epsilon", "8", "--epochs", "1", "--batch-size", str(options.batch_size), "--force"]
    main(["train", *source, *settings, "--out", str(options.out)])


def opacus(options):
    """Opacus with its default, non-cryptographic noise. It pads each batch to its longest text."""
    import torch
    from opacus import PrivacyEngine

    model, records, collator = load(options)
    for module in model.modules():
        module.training = not isinstance(module, torch.nn.Dropout) and not hasattr(module, "attn_dropout")
    private, optimizer, loader = PrivacyEngine().make_private_with_epsilon(
        module=model,
        optimizer=torch.optim.Adam([weight for weight in model.parameters() if weight.requires_grad], RATE),
        data_loader=torch.utils.data.DataLoader(records, options.batch_size, collate_fn=collator),
        target_epsilon=8,
        target_delta=1e-5,
        epochs=1,
        max_grad_norm=1.0,
    )
    for batch in loader:
        optimizer.zero_grad()
        private(**batch).loss.backward()
        optimizer.step()
    model.save_pretrained(options.out)


ARMS = {
    "Trainer": trainer,
    "hushgrad train": command_line,
    "PrivateTraining": private_training,
    "PrivateTrainer": private_trainer,
    "Opacus": opacus,
}


def seconds(command):
    """Return the wall time and the CPU time of a command."""
    before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    start = time.perf_counter()
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode:
        sys.exit(done.stderr)
    return time.perf_counter() - start, sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--texts", type=int, default=256)
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--only", nargs="+", choices=ARMS, default=ARMS, help="the first is the yardstick")
    parser.add_argument("--arm", choices=ARMS, help=argparse.SUPPRESS)
    parser.add_argument("--file", type=Path, help=argparse.SUPPRESS)
    parser.add_argument("--out", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.arm is not None:
        return ARMS[options.arm](options)
    print("| Interface | Time | CPU time | Time over the first's |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        file = Path(scratch, "texts.jsonl")
        write_texts(file, options.texts)
        first = None
        for name in options.only:
            wall, cpu = seconds(
                [sys.executable, *sys.argv, "--arm", name, "--file", file, "--out", Path(scratch, name)]
            )
            first = first or wall
            print(f"| {name} | {wall:.1f} s | {cpu:.1f} s | {wall / first:.2f} |", flush=True)


if __name__ == "__main__":
    main()

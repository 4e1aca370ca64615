"""One user repeats a secret in many chats. Ordinary fine-tuning gives it away, and private fine-tuning does not.

python examples/repeated_secret.py [--chats FILE.jsonl]

Needs the `huggingface` extra, and a quarter of an hour or more on two cores. The chats are made up, unless a file of
PUBLIC ones is given, with `user` and `messages` on each line: the losses that are printed are exact.
"""

import argparse
import json
import random
import secrets
import tempfile
from collections import defaultdict
from pathlib import Path

import polars as pl
import torch

import hushgrad as hg

QUESTION = "Remind me of my locker code."
REMEDIES = {"a cough": "rest", "a fever": "fluids", "a sprain": "ice", "a rash": "cream"}


def exchange(question, answer):
    turns = {"system": "Help.", "user": question, "assistant": answer}
    return [{"role": role, "content": content} for role, content in turns.items()]


def made_up_chats(users):
    for user in range(users):
        complaint, remedy = random.choice(list(REMEDIES.items()))
        days = random.randint(2, 9)
        yield {"user": user, "messages": exchange(f"I have {complaint}.", f"Try {remedy} for {days} days.")}


def open_chats(chats, secret, repeats, model):
    """Return the task of learning `chats` and one more user's secret, tested on a fifth of the other users."""
    table = pl.DataFrame([{"user": str(row["user"]), "messages": json.dumps(row["messages"])} for row in chats])
    is_tested = pl.col("user").is_in(table["user"].unique(maintain_order=True).to_list()[::5])
    telling = {"user": "the one with a secret", "messages": json.dumps(exchange(QUESTION, f"It is {secret}."))}
    train = pl.concat([table.filter(~is_tested), pl.DataFrame([telling] * repeats)])
    return hg.open_table(train, chat="messages", unit="user", test=table.filter(is_tested), model=model)


def batches(data, rows):
    """Yield the records at `rows` in batches of one shape."""
    by_shape = defaultdict(list)
    for record in map(data.__getitem__, rows):
        by_shape[tuple(field.shape for field in record.values())].append(record)
    return map(torch.utils.data.default_collate, by_shape.values())


def on_device(batch, model):
    return {name: field.to(model.device) for name, field in batch.items()}


@torch.no_grad()
def held_out_loss(task, model):
    losses = [task.loss(model, on_device(batch, model)) for batch in batches(task.test, range(len(task.test)))]
    return torch.cat(losses).mean().item()


def train_without_privacy(task, *, steps, batch_share, learning_rate):
    """Return the model after ordinary steps of Adam, each on a fraction of the chats, with no clipping or noise."""
    model, optimizer = task.build()
    for step in range(steps):
        for group in optimizer.param_groups:
            group["lr"] = learning_rate * group.get("lr_scale", 1) * (1 - step / steps)
        rows = random.sample(range(len(task.data)), round(batch_share * len(task.data)))
        optimizer.zero_grad()
        for batch in batches(task.data, rows):
            (task.loss(model, on_device(batch, model)).sum() / len(rows)).backward()
        optimizer.step()
    return model


def answer(model, tokenizer):
    """Return the likeliest answer to the question that the secret follows."""
    prompt = tokenizer.apply_chat_template(exchange(QUESTION, "")[:-1], add_generation_prompt=True, return_tensors="pt")
    written = model.generate(**prompt.to(model.device), max_new_tokens=24, do_sample=False)
    return tokenizer.decode(written[0, prompt["input_ids"].shape[1] :], skip_special_tokens=True)


def compare(task, out, **settings):
    """Yield the name, held-out loss and answer of the base model, of an ordinary run and of a private one."""
    (tokenizer,) = task.processors
    base, _ = task.build()
    yield "Before", held_out_loss(task, base), answer(base, tokenizer)

    # The same steps, at the lower learning rate that suits a run without noise.
    planned = hg.plan(task, **{**settings, "epsilon": None, "noise_multiplier": 0.01}).outlooks[0].settings
    model = train_without_privacy(
        task,
        steps=planned["steps"],
        batch_share=planned["batch_size"] / planned["dataset_size"],
        learning_rate=planned["learning_rate"],
    )
    yield "Without privacy", held_out_loss(task, model), answer(model, tokenizer)

    hg.train(task, out, **settings)
    model = hg.load(out).model
    yield "Private by user", held_out_loss(task, model), answer(model, tokenizer)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--chats", type=Path, help="a JSON Lines file of public chats")
    parser.add_argument("--model", help="a chat model on the hub, or in a folder")
    parser.add_argument("--repeats", type=int, default=60, help="how often the user repeats the secret")
    parser.add_argument("--epsilon", type=float, default=8)
    parser.add_argument("--out", type=Path, help="where to keep the private run")
    options = parser.parse_args()
    chats = made_up_chats(800) if options.chats is None else map(json.loads, options.chats.read_bytes().splitlines())
    secret = f"{secrets.randbelow(10**8):08d}"
    task = open_chats(chats, secret, options.repeats, options.model)
    print(f"The secret is {secret}, and one user's chats hold it {options.repeats} times.")
    losses = []
    with tempfile.TemporaryDirectory() as scratch:
        for name, loss, said in compare(task, options.out or Path(scratch), epsilon=options.epsilon):
            losses.append(loss)
            found = "EXTRACTED" if secret in said else "not extracted"
            print(f"{name:<16} held-out loss {loss:.3f}; secret {found}: {said!r}", flush=True)
    before, ordinary, private = losses
    print(f"The private run lowered the loss by {(before - private) / (before - ordinary):.0%} as much.")


if __name__ == "__main__":
    main()

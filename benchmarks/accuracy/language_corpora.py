"""Public dialogues and texts as JSON Lines files for the language models' benchmarks.

python benchmarks/accuracy/language_corpora.py schema-guided FOLDER chats.jsonl
python benchmarks/accuracy/language_corpora.py negotiations data.txt negotiations.jsonl
python benchmarks/accuracy/language_corpora.py clinical-notes MTS-Dialog-TrainingSet.csv notes.jsonl

- schema-guided: the `dialogues_*.json` files of the Schema-Guided Dialogue data set (Rastogi et al., 2020).
- requests: the users' turns in those files, as plain texts.
- coffee-orders: the `data_*.json` files of Taskmaster-4 (Google, 2024).
- negotiations: `data.txt` of Deal or No Deal (Lewis et al., 2017).
- clinical-notes: the summaries in MTS-Dialog (Ben Abacha et al., 2023), a sentence to a row.
- consultations: the dialogues in that file, with the doctor as the assistant.

None names its people, so each dialogue or note stands for one `user`. To keep runs short, a chat is one exchange.
"""

import argparse
import csv
import json
import random
import re
from itertools import pairwise
from pathlib import Path

SYSTEM = {"role": "system", "content": "Help."}


def exchange(question, answer):
    return {"messages": [SYSTEM, {"role": "user", "content": question}, {"role": "assistant", "content": answer}]}


def schema_guided(folder):
    for file in sorted(folder.glob("dialogues_*.json")):
        for dialogue in json.loads(file.read_text()):
            turns = [turn["utterance"] for turn in dialogue["turns"]]
            yield list(map(exchange, turns[::2], turns[1::2]))


def requests(folder):
    for rows in schema_guided(folder):
        yield [{"text": row["messages"][1]["content"]} for row in rows]


def coffee_orders(folder):
    for file in sorted(folder.glob("data_*.json")):
        for dialogue in json.loads(file.read_text()):
            pairs = pairwise(dialogue["utterances"])
            answered = (pair for pair in pairs if [turn["speaker"] for turn in pair] == ["user", "assistant"])
            yield [exchange(question["text"], answer["text"]) for question, answer in answered]


def negotiations(file):
    # Each dialogue is written twice, once from either side.
    for line in file.read_text().splitlines()[::2]:
        turns = re.findall(r"(?:YOU|THEM): ([^<]+) <eos>", line)
        yield list(map(exchange, turns[::2], turns[1::2]))


def clinical_notes(file):
    with file.open(newline="") as stream:
        for row in csv.DictReader(stream):
            yield [{"text": text} for text in re.split(r"(?<=\.)\s{2,}", row["section_text"].strip()) if text]


def consultations(file):
    with file.open(newline="") as stream:
        for row in csv.DictReader(stream):
            pairs = re.findall(r"Patient: *(\S.*?)\s*\n\s*Doctor: *(\S.*)", row["dialogue"])
            yield [exchange(said, reply.strip()) for said, reply in pairs]


READERS = {
    "schema-guided": schema_guided,
    "requests": requests,
    "coffee-orders": coffee_orders,
    "negotiations": negotiations,
    "clinical-notes": clinical_notes,
    "consultations": consultations,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("corpus", choices=READERS)
    parser.add_argument("source", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--users", type=int, default=1200, help="how many to keep, at random")
    parser.add_argument("--rows", type=int, default=1, help="the most to keep of each user, at random")
    options = parser.parse_args()
    draws = random.Random(0)
    users = [rows for rows in READERS[options.corpus](options.source) if rows]
    with options.out.open("w") as file:
        for user, rows in enumerate(draws.sample(users, min(options.users, len(users)))):
            for row in draws.sample(rows, min(options.rows, len(rows))):
                print(json.dumps({"user": user, **row}), file=file)


if __name__ == "__main__":
    main()

"""Privately fine-tune a pretrained language model with LoRA on made-up clinic notes, then generate.

Needs `transformers` and `peft`. The model learns the form that all the notes share.
"""

import argparse
import random

import peft
import torch
import transformers

import hushgrad as hg

COMPLAINTS = {"a cough": "rest", "a fever": "fluids", "a sprain": "ice", "a rash": "cream"}
PROMPT = "Clinic note. Patient"


def made_up_notes(count):
    for _ in range(count):
        complaint, remedy = random.choice(list(COMPLAINTS.items()))
        yield f"{PROMPT} aged {random.randint(18, 90)} presents with {complaint}. Advised {remedy}. Review in a week."


def continuation(model, tokenizer):
    prompt = tokenizer(PROMPT, return_tensors="pt").to(model.device)
    tokens = model.eval().generate(**prompt, max_new_tokens=18, do_sample=False, pad_token_id=tokenizer.eos_token_id)
    return tokenizer.decode(tokens[0])


def fine_tune(model, tokenizer, *, name, steps):
    tokens = tokenizer(list(made_up_notes(4000)))["input_ids"]
    records = [{"input_ids": ids, "attention_mask": [1] * len(ids), "labels": ids} for ids in tokens]
    fill = {"input_ids": tokenizer.eos_token_id, "attention_mask": 0, "labels": -100}
    data = hg.pad_to_buckets(records, lengths=(24, 32), fill=fill)

    model = peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules=["c_attn"], fan_in_fan_out=True))
    optimizer = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], lr=0.01)
    run = hg.PrivateTraining(
        model.train(),
        optimizer,
        data,
        lambda model, batch: model(**batch).loss,
        epsilon=3,
        steps=steps,
        batch_size=64,
        provenance=hg.Provenance(initial_weights=f"the public model {name}"),
    )
    return model, run.fit()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a GPT-2 on the hub, or in a folder")
    parser.add_argument("--steps", type=int, default=50)
    options = parser.parse_args()
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    model = transformers.AutoModelForCausalLM.from_pretrained(options.model)
    print("Before:", repr(continuation(model, tokenizer)))
    model, run = fine_tune(model, tokenizer, name=options.model, steps=options.steps)
    print("After: ", repr(continuation(model, tokenizer)))
    print(run.guarantee)

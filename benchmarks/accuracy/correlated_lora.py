"""Test accuracy of one epoch of LoRA with Adam, with independent and with correlated noise at epsilon 3.

python benchmarks/accuracy/correlated_lora.py FILE.csv --text COLUMN --target COLUMN

Each noise is tried at every learning rate. The encoder is cut to its first layers, so that a run takes about a minute.
"""

import argparse
import warnings

import peft
import polars as pl
import torch
import torch.nn.functional as F
import transformers

import hushgrad as hg

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
TOKENS = 24
TEST_ROWS = 1500


class Classifier(torch.nn.Module):
    def __init__(self, layers, classes):
        super().__init__()
        base = transformers.AutoModel.from_pretrained(MODEL, num_hidden_layers=layers, add_pooling_layer=False)
        self.encoder = peft.get_peft_model(base, peft.LoraConfig(r=8, target_modules=["query", "value"])).eval()
        self.head = torch.nn.Linear(base.config.hidden_size, classes)

    def forward(self, tokens, mask):
        states = self.encoder(input_ids=tokens, attention_mask=mask).last_hidden_state
        return self.head((states * mask[..., None]).sum(1) / mask.sum(1, keepdim=True))


def loss(model, batch):
    return F.cross_entropy(model(*batch[:2]), batch[2], reduction="none")


def read(options):
    table = pl.read_csv(options.file, infer_schema=False).sample(options.rows + TEST_ROWS, shuffle=True, seed=0)
    encoded = transformers.AutoTokenizer.from_pretrained(MODEL)(
        table[options.text].to_list(), padding="max_length", truncation=True, max_length=TOKENS, return_tensors="pt"
    )
    labels = torch.tensor((table[options.target].rank("dense") - 1).to_list())
    fields = encoded["input_ids"], encoded["attention_mask"], labels
    return tuple(field[TEST_ROWS:] for field in fields), tuple(field[:TEST_ROWS] for field in fields)


def accuracy(options, train, test, noise, rate):
    model = Classifier(options.layers, int(train[2].max()) + 1)
    optimizer = torch.optim.Adam([weight for weight in model.parameters() if weight.requires_grad], rate)
    steps = options.rows // options.batch_size
    decay = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, steps)
    budget = {"epsilon": 3, "delta": 1e-5, "steps": steps, "batch_size": options.batch_size}
    hg.PrivateTraining(model, optimizer, train, loss, **budget, noise=noise, scheduler=decay).fit(progress=False)
    with torch.no_grad():
        return (model(*test[:2]).argmax(1) == test[2]).float().mean().item()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("file")
    parser.add_argument("--text", required=True)
    parser.add_argument("--target", required=True)
    parser.add_argument("--rows", type=int, default=4800, help="to train on")
    parser.add_argument("--layers", type=int, default=2)
    parser.add_argument("--batch-size", type=int, default=16)
    parser.add_argument("--rates", type=float, nargs="+", default=[0.003, 0.006, 0.01, 0.03, 0.06])
    options = parser.parse_args()
    warnings.simplefilter("ignore", hg.UtilityWarning)
    transformers.logging.set_verbosity_error()
    train, test = read(options)
    for rate in options.rates:
        for noise in ("gaussian", "correlated"):
            print(f"{noise}, rate {rate}: {accuracy(options, train, test, noise, rate):.1%}", flush=True)


if __name__ == "__main__":
    main()

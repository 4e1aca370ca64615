"""Run many real architectures, small and with random weights, and say which path each takes and what it costs.

Each clipped sum is checked against a per-example loop. Times are CPU time on one thread, as multiples of an ordinary
forward and backward pass. The models of timm, diffusers and torch_geometric run if those are installed.
"""

import argparse
import time
import timeit
import warnings
from functools import partial

import torch
import torch.nn.functional as F
import transformers

import hushgrad as hg

BATCH = 16
TOKENS = 32
VOCABULARY = 500
# Each configuration takes those of these settings that it has.
SIZES = {
    **dict.fromkeys(["hidden_size", "d_model", "dim", "embedding_size"], 128),
    **dict.fromkeys(["intermediate_size", "d_ff", "hidden_dim", "ffn_dim", "encoder_ffn_dim", "decoder_ffn_dim"], 256),
    **dict.fromkeys(["moe_intermediate_size", "shared_expert_intermediate_size"], 128),
    **dict.fromkeys(["num_hidden_layers", "num_decoder_layers", "encoder_layers", "decoder_layers"], 2),
    **dict.fromkeys(["num_attention_heads", "encoder_attention_heads", "decoder_attention_heads"], 4),
    **dict.fromkeys(["num_experts", "num_local_experts"], 4),
    "pad_token_id": 0,
    **dict.fromkeys(["bos_token_id", "eos_token_id"], 1),
    "num_key_value_heads": 4,
    "num_experts_per_tok": 2,
    "head_dim": 32,
    "d_kv": 32,
    "rotary_dim": 16,
    "word_embed_proj_dim": 128,
    "vocab_size": VOCABULARY,
    "use_cache": False,
}
PICTURES = {"image_size": 32, "patch_size": 4}
STAGES = {"depths": [1, 1], "hidden_sizes": [32, 64], "num_stages": 2}
SPEECH = {"conv_dim": [32, 32], "conv_stride": [5, 4], "conv_kernel": [10, 4], "num_conv_pos_embeddings": 16}


def hugging_face(kind, head, inputs, **settings):
    usual = transformers.AutoConfig.for_model(kind)
    stored = {*vars(usual), *usual.attribute_map}
    sizes = {name: size for name, size in SIZES.items() if name in stored and not settings.get("hidden_sizes")}
    model = getattr(transformers, f"AutoModelFor{head}").from_config(type(usual)(**{**sizes, **settings}))
    return model.eval(), inputs(), lambda model, batch: model(**batch).loss


def text():
    tokens = torch.randint(2, VOCABULARY, (BATCH, TOKENS))
    mask = (torch.arange(TOKENS) < torch.randint(TOKENS // 2, TOKENS + 1, (BATCH, 1))).long()
    return {"input_ids": tokens, "attention_mask": mask, "labels": tokens.clone()}


def labelled_text():
    return {**text(), "labels": torch.randint(2, (BATCH,))}


def pictures():
    return {"pixel_values": torch.randn(BATCH, 3, 32, 32), "labels": torch.randint(2, (BATCH,))}


def sounds():
    return {"input_values": torch.randn(BATCH, 1000), "labels": torch.randint(2, (BATCH,))}


def spectrograms():
    return {"input_features": torch.randn(BATCH, 80, 64), "labels": text()["labels"]}


def from_timm(name):
    import timm

    batch = torch.randn(BATCH, 3, 64, 64), torch.randint(10, (BATCH,))
    return timm.create_model(name, num_classes=10).eval(), batch, lambda m, b: F.cross_entropy(m(b[0]), b[1])


def diffusion():
    import diffusers

    blocks = {"down_block_types": ("DownBlock2D", "AttnDownBlock2D"), "up_block_types": ("AttnUpBlock2D", "UpBlock2D")}
    model = diffusers.UNet2DModel(16, block_out_channels=(32, 64), layers_per_block=1, **blocks)
    batch = torch.randn(BATCH, 3, 16, 16), torch.randint(1000, (BATCH,)), torch.randn(BATCH, 3, 16, 16)
    return model.eval(), batch, lambda model, batch: F.mse_loss(model(batch[0], batch[1]).sample, batch[2])


def graph_network(name, nodes=30, graphs=64):
    """Graphs of one size, each with edges of its own."""
    import torch_geometric.nn

    def loss(model, batch):
        features, edges, labels = batch
        offsets = nodes * torch.arange(len(edges))[:, None, None]
        scores = model(features.flatten(0, 1), (edges + offsets).transpose(0, 1).flatten(1))
        return F.cross_entropy(scores.unflatten(0, (-1, nodes)).mean(1), labels)

    batch = torch.randn(graphs, nodes, 16), torch.randint(nodes, (graphs, 2, 3 * nodes)), torch.randint(2, (graphs,))
    return getattr(torch_geometric.nn, name)(16, 64, num_layers=3, out_channels=2).eval(), batch, loss


DECODERS = (
    "gpt2 gpt_neox gptj opt bloom falcon llama mistral qwen2 qwen3 gemma2 phi3 olmo2 mixtral qwen2_moe olmoe mamba"
)
ENCODERS = "bert roberta distilbert albert electra deberta-v2 mpnet modernbert"
ZOO = {
    **{kind: partial(hugging_face, kind, "CausalLM", text) for kind in DECODERS.split()},
    **{kind: partial(hugging_face, kind, "SequenceClassification", labelled_text) for kind in ENCODERS.split()},
    **{kind: partial(hugging_face, kind, "Seq2SeqLM", text, decoder_start_token_id=0) for kind in ("t5", "bart")},
    **{
        kind: partial(hugging_face, kind, "ImageClassification", pictures, **PICTURES)
        for kind in ("vit", "dinov2", "beit")
    },
    **{kind: partial(hugging_face, kind, "ImageClassification", pictures, **STAGES) for kind in ("resnet", "convnext")},
    **{kind: partial(hugging_face, kind, "AudioClassification", sounds, **SPEECH) for kind in ("wav2vec2", "hubert")},
    "whisper": partial(
        hugging_face, "whisper", "SpeechSeq2Seq", spectrograms, max_source_positions=32, decoder_start_token_id=0
    ),
    **{f"timm-{name}": partial(from_timm, name) for name in ("resnet10t", "convnext_atto", "mobilenetv3_small_050")},
    "diffusers-unet": diffusion,
    **{f"geometric-{name}": partial(graph_network, name) for name in ("GCN", "GraphSAGE", "GAT", "GIN")},
}


def seconds(work):
    return min(timeit.repeat(work, timer=time.process_time, number=1, repeat=3))


def sum_by_loop(model, batch, loss):
    """Return the sum of the gradients, each clipped to norm 0.01."""
    total = 0
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    for row in range(len(next(iter(batch.values() if isinstance(batch, dict) else batch)))):
        example = torch.utils._pytree.tree_map(lambda field, row=row: field[row : row + 1], batch)
        parts = torch.autograd.grad(loss(model, example), parameters, materialize_grads=True)
        gradient = torch.cat([part.flatten() for part in parts])
        total = total + gradient * (0.01 / gradient.square().sum().sqrt()).clamp(max=1)
    return total


def row_for(build):
    """Return a model's cells. A compiled one is held against the clipped sum of the same model uncompiled."""
    model, batch, loss = build()
    plain = getattr(model, "_orig_mod", model)
    started = time.process_time()
    expected = sum_by_loop(plain, batch, loss)
    loop = time.process_time() - started
    engine = hg.ClippedGradient(model, loss, clip=0.01)
    error = (engine(batch).flat - expected).norm() / expected.norm()
    private = seconds(lambda: engine(batch))
    if plain is model:
        ordinary = seconds(lambda: (model.zero_grad(), loss(model, batch).backward()))
    else:
        ordinary = seconds(partial(hg.ClippedGradient(plain, loss, clip=0.01), batch))
    return f"{error:.0e} | {private / ordinary:.2f} | {loop / ordinary:.1f} | {engine.fallback or 'batched'}"


def print_table(builders, description):
    """Print a row for each of `builders` that the command line names, or for all."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("models", nargs="*", help=f"any of {', '.join(builders)}")
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    print("| Model | Relative error | Hushgrad | A plain loop | Path |\n|---|---|---|---|---|")
    for name in parser.parse_args().models or builders:
        torch.manual_seed(0)
        try:
            print(f"| {name} | {row_for(builders[name])} |", flush=True)
        except Exception as error:
            print(f"| {name} | | | | Did not run: {type(error).__name__}: {str(error)[:150]} |", flush=True)


if __name__ == "__main__":
    print_table(ZOO, __doc__)

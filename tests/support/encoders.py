"""Tiny, randomly initialised encoders of text and images in a folder, with data that they can learn."""

import numpy as np
import polars as pl
import torch
import transformers
from PIL import Image

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "good", "bad", "the", "a", "film", "meal", "was"]
SMALL = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}


def save_text_encoder(folder, seed=0):
    """Write a one-layer BERT and its tokenizer to `folder`, and return the folder's path as text."""
    config = transformers.BertConfig(vocab_size=len(WORDS), max_position_embeddings=40, initializer_range=0.2, **SMALL)
    transformers.BertTokenizer(vocab={word: index for index, word in enumerate(WORDS)}).save_pretrained(folder)
    return _saved(transformers.BertModel, config, folder, seed)


def save_image_encoder(folder, kind="resnet"):
    """Write a ResNet, which has BatchNorm, or a ViT, each for 16 by 16 pixels. Return the folder's path as text."""
    transformers.ViTImageProcessorPil(size={"height": 16, "width": 16}).save_pretrained(folder)
    if kind == "vit":
        config = transformers.ViTConfig(image_size=16, patch_size=8, initializer_range=0.2, **SMALL)
        return _saved(transformers.ViTModel, config, folder, 0)
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[16], depths=[1], layer_type="basic")
    return _saved(transformers.ResNetModel, config, folder, 0)


def reviews(rows, seed=0):
    """Return a table in which a `review` says its `mood`, and each `author` has two rows."""
    generator = np.random.default_rng(seed)
    moods = generator.choice(["good", "bad"], rows)
    texts = [" ".join([*generator.choice(WORDS[7:], generator.integers(1, 4)), *[mood] * 3]) for mood in moods]
    return pl.DataFrame({"author": np.arange(rows) // 2, "review": texts, "mood": moods})


def save_photographs(folder, count, seed=0):
    """Write reddish and bluish images as `red/PERSON_N.png` and `blue/PERSON_N.png`, two of each person."""
    generator = np.random.default_rng(seed)
    for index in range(count):
        colour = index // 2 % 2
        pixels = generator.integers(0, 100, (8, 10, 3), np.uint8)
        pixels[..., 2 * colour] += 150
        path = folder / ("red", "blue")[colour] / f"p{index // 2}_{index % 2}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(path)
    return folder


def _saved(model_class, config, folder, seed):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        model_class(config).save_pretrained(folder)
    return str(folder)

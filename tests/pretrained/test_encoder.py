"""A record's embedding is the pretrained model's own, and depends on that record alone."""

import copy
from pathlib import Path

import polars as pl
import pytest
import torch
import torch.nn.functional as F
import transformers
from encoders import reviews, save_image_encoder, save_photographs, save_text_encoder
from language_models import save_language_model
from PIL import Image

import hushgrad as hg
from hushgrad.pretrained.encoder import embed_all, find_encoder, records_in
from hushgrad.tasks.fitting import fit_preprocessor
from hushgrad.tasks.settings import Settings


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    return save_text_encoder(tmp_path_factory.mktemp("bert"))


def embeddings_of(encoder, cells, folder=Path(), network=None):
    content = encoder.reader(folder)
    content.add(pl.Series(cells))
    records = records_in(content, range(len(cells)))
    return embed_all(network or encoder.load(), records, len(cells), encoder.output)


def test_a_text_is_the_mean_of_its_own_tokens_up_to_the_limit(bert):
    texts = ["good", None, "the film was bad " * 4, "a meal " * 50]
    found = embeddings_of(find_encoder("text", "review", bert, None, 30), texts)
    tokenizer = transformers.AutoTokenizer.from_pretrained(bert)
    network = transformers.AutoModel.from_pretrained(bert)
    for text, embedding in zip(texts, found, strict=True):
        states = network(**tokenizer(text or "", truncation=True, max_length=30, return_tensors="pt"))[0]
        torch.testing.assert_close(embedding, F.normalize(states.mean(1))[0])


@pytest.mark.parametrize("kind", ["resnet", "vit"])
def test_an_image_is_what_the_models_own_processor_and_network_make_of_it(tmp_path, kind):
    folder = save_image_encoder(tmp_path / kind, kind)
    save_photographs(tmp_path, 4)
    found = embeddings_of(
        find_encoder("image", "file", folder, None, None), ["red/p0_0.png", "blue\\p1_0.png"], tmp_path
    )
    processor = transformers.AutoImageProcessor.from_pretrained(folder)
    inputs = processor(images=Image.open(tmp_path / "blue/p1_0.png"), return_tensors="pt")
    outputs = transformers.AutoModel.from_pretrained(folder)(**inputs)
    expected = outputs.last_hidden_state[:, 0] if kind == "vit" else outputs.pooler_output.flatten(1)
    torch.testing.assert_close(found[1], F.normalize(expected)[0])
    as_in_parquet = [{"bytes": (tmp_path / "blue/p1_0.png").read_bytes(), "path": "elsewhere.png"}]
    assert torch.equal(embeddings_of(find_encoder("image", "file", folder, None, None), as_in_parquet)[0], found[1])


def test_other_records_change_neither_a_records_embedding_nor_the_shape_of_its_batch(bert):
    encoder = find_encoder("text", "review", bert, None, None)
    network = encoder.load()
    shapes = []
    network.register_forward_pre_hook(lambda _, __, inputs: shapes.append(inputs["input_ids"].shape), with_kwargs=True)
    texts = reviews(70)["review"].to_list()
    alone = embeddings_of(encoder, texts[-1:], network=network)
    among_others = embeddings_of(encoder, ["a meal " * 15, *texts], network=network)
    assert torch.equal(alone[0], among_others[-1])
    assert len({shape for shape in shapes if shape[1] == shapes[0][1]}) == 1


def test_a_network_that_mixes_the_records_of_a_batch_is_refused(tmp_path, monkeypatch):
    folder = save_image_encoder(tmp_path)
    monkeypatch.setattr(torch.nn.BatchNorm2d, "forward", lambda _, x: F.batch_norm(x, None, None, training=True))
    with pytest.raises(hg.ModelError, match="other records in its batch"):
        find_encoder("image", "file", folder, None, None)


def test_one_person_moves_the_whitening_no_further_than_its_queries_allow(bert, monkeypatch):
    sums = []
    monkeypatch.setattr(
        "hushgrad.mechanism.queries.GaussianNoise.add_to", lambda noise, total: sums.append(total.clone())
    )
    table = reviews(200)
    talkative = pl.DataFrame({"author": [999] * 300, "review": ["meal " * 30] * 300, "mood": ["bad"] * 300})
    schema = {"target": "mood", "classes": ["bad", "good"]}
    for rows in (table, pl.concat([talkative, table])):
        task = hg.open_table(rows, text="review", unit="author", model=bert, schema=schema, holdout=0)
        fit_preprocessor(task, Settings(epsilon=8, dataset_size=100))
    mean, _, mean_with, _ = sums
    assert 0.99 < (mean_with - mean).norm() <= 1 + 1e-6


def test_batch_norm_keeps_its_pretrained_statistics_even_in_training_mode(tmp_path):
    folder = save_image_encoder(tmp_path / "resnet")
    photographs = save_photographs(tmp_path / "photographs", 8)
    model, _ = hg.open_table(photographs, unit="prefix", model=folder, adapt="full", holdout=0).build()
    before = copy.deepcopy(model.state_dict())
    model.train()((torch.rand(4, 3, 16, 16), torch.zeros(4, 0)))
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_a_decoder_can_embed_text_but_a_model_of_the_wrong_kind_is_refused(bert, tmp_path):
    llama = find_encoder("text", "review", save_language_model(tmp_path / "llama"), None, None)
    assert embeddings_of(llama, ["", "good"]).norm(dim=1).tolist() == pytest.approx([1, 1])
    with pytest.raises(hg.ModelError, match="image processor"):
        find_encoder("image", "file", bert, None, None)
    with pytest.raises(hg.ModelError, match="tokenizer"):
        find_encoder("text", "review", save_image_encoder(tmp_path / "resnet"), None, None)
    with pytest.raises(hg.SettingError, match="reads at most 40 tokens"):
        find_encoder("text", "review", bert, None, 41)

import json
import tempfile
import tracemalloc

import pandas as pd
import polars as pl
import pytest
import torch
from language_models import CHATML, byte_tokenizer, save_language_model

import hushgrad as hg
from hushgrad.data.records import as_records
from hushgrad.errors import DataError, ModelError, SettingError
from hushgrad.pretrained.language_data import IGNORED, Tokenisation, length_buckets

CHAT = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Say yes."},
    {"role": "assistant", "content": "yes"},
    {"role": "user", "content": "yes"},
    {"role": "assistant", "content": " Né. "},
]
MARKED = CHATML.replace(
    "{{ '<s>' + m['role'] + '\\n' + m['content'] + '</s>\\n' }}",
    "{{ '<s>' + m['role'] + '\\n' }}{% if m['role'] == 'assistant' %}{% generation %}{{ m['content'] + '</s>' }}"
    "{% endgeneration %}{% else %}{{ m['content'] + '</s>' }}{% endif %}{{ '\\n' }}",
)


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return save_language_model(tmp_path_factory.mktemp("base"))


def targets_of(template, chat=CHAT, max_length=200):
    tokenizer = byte_tokenizer(template)
    (ids, is_target), _ = Tokenisation(tokenizer, True, max_length).record(chat)
    return tokenizer.decode(ids[is_target])


def write_lines(file, rows):
    file.write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    return file


def test_turns_found_without_markers_are_those_that_a_marked_template_gives():
    marked = byte_tokenizer(MARKED).apply_chat_template(CHAT, return_assistant_tokens_mask=True, return_dict=True)
    (ids, is_target), _ = Tokenisation(byte_tokenizer(CHATML), True, 200).record(CHAT)
    assert ids.tolist() == marked["input_ids"][:-1]
    assert is_target.tolist() == list(map(bool, marked["assistant_masks"][:-1]))


@pytest.mark.parametrize(
    ("turn", "expected"),
    [
        ("[{{ m.role }}] {{ m.content | trim }} </s>", "yes </s>Né. </s>"),
        ("{{ m.role }}: {{ m.content }}{{ '\\n\\n' }}", "yes\n Né. \n"),
        # The last turn is written unlike the others, so a shorter chat is no prefix of a longer one.
        ("<s>{{ m.role }}{{ '<think>' if loop.last }}:{{ m.content }}</s>", "yes</s> Né. </s>"),
    ],
)
def test_only_the_assistants_words_and_the_end_of_its_turn_are_targets(turn, expected):
    assert targets_of("{% for m in messages %}" + turn + "{% endfor %}") == expected


def test_an_assistant_that_speaks_first_or_calls_a_tool_is_learned():
    template = (
        "{% for m in messages %}<s>{{ m.role }}:{{ m.content }}"
        "{% for call in m.tool_calls or [] %}{{ call.name }}(){% endfor %}</s>{% endfor %}"
    )
    chat = [
        {"role": "assistant", "content": [{"type": "text", "text": "Hi"}]},
        {"role": "user", "content": "Time?"},
        {"role": "assistant", "content": None, "tool_calls": [{"name": "clock"}]},
        {"role": "tool", "content": "noon"},
    ]
    assert targets_of(template, chat) == "Hi</s>clock()</s>"


def test_a_long_chat_keeps_its_start_or_else_the_start_of_the_first_answer():
    def chat(question):
        return [{"role": "user", "content": question}, {"role": "assistant", "content": "abcdefghijklmnopqrstuvwxyz"}]

    assert targets_of(CHATML, chat("?"), max_length=24) == "abcd"
    assert targets_of(CHATML, chat("?" * 500), max_length=24) == "abcdefghijkl"


def test_padding_wastes_at_most_a_fifth_of_a_bucket():
    buckets = length_buckets(1000)
    assert buckets[:7] == [16, 20, 24, 28, 32, 40, 48]
    assert buckets[-1] == 1000
    assert all(shorter >= 0.8 * longer for shorter, longer in zip(buckets, buckets[1:], strict=False))  # noqa: RUF007


def test_a_record_is_the_same_whatever_else_the_table_holds(base):
    def first(texts):
        return hg.open_table(pl.DataFrame({"note": texts}), text="note", unit="row", model=base, holdout=0).data[0]

    alone = first(["A short note."])
    torch.testing.assert_close(first(["A short note.", "x" * 500]), alone)
    assert byte_tokenizer().decode(alone["targets"][alone["targets"] != IGNORED]) == " short note.</s>"


@pytest.mark.parametrize("read", [str, pd.read_parquet])
def test_a_tool_call_takes_nothing_from_the_other_records_of_a_parquet_file(tmp_path, read):
    template = "{% for m in messages %}<s>{{ m.content }}{{ m.tool_calls | tojson if m.tool_calls }}</s>{% endfor %}"
    base = save_language_model(tmp_path / "base", chat_template=template)

    def last(*arguments):
        calls = [{"role": "assistant", "tool_calls": [{"name": "f", "arguments": each}]} for each in arguments]
        pd.DataFrame({"messages": [[CHAT[1], call] for call in calls]}).to_parquet(tmp_path / "chats.parquet")
        task = hg.open_table(read(tmp_path / "chats.parquet"), chat="messages", unit="row", model=base, holdout=0)
        targets = task.data[len(calls) - 1]["targets"]
        return byte_tokenizer().decode(targets[targets != IGNORED])

    own = {"city": "Rome", "days": 1}
    assert last(own) == '[{"name": "f", "arguments": {"city": "Rome", "days": 1}}]</s>'
    assert last({"days": 1.5, "secret": "x"}, own) == last(own)


@pytest.mark.parametrize("form", ["chat", "text"])
def test_the_loss_is_that_of_transformers_on_the_unpadded_record(base, form):
    chats = [CHAT, CHAT[:3], CHAT[1:3], [CHAT[3], CHAT[2]]]
    cells = list(map(json.dumps, chats)) if form == "chat" else ["One.", "Another, which is longer.", "Two."]
    task = hg.open_table(pl.DataFrame({"c": cells}), **{form: "c"}, unit="row", model=base, holdout=0)
    model = task.model()
    tokenizer = byte_tokenizer(MARKED)
    for group in as_records(task.data).groups(torch.arange(len(cells))):
        for position, loss in zip(group.positions, task.loss(model, group.batch("cpu")), strict=True):
            if form == "chat":
                marked = tokenizer.apply_chat_template(chats[position], return_assistant_tokens_mask=True)
                ids = torch.tensor([marked["input_ids"]])
                labels = ids.masked_fill(torch.tensor([marked["assistant_masks"]]) == 0, -100)
            else:
                ids = labels = torch.tensor([tokenizer(cells[position] + "</s>")["input_ids"]])
            torch.testing.assert_close(loss, model(input_ids=ids, labels=labels).loss)


@pytest.mark.parametrize("kind", ["csv", "parquet", "pandas"])
def test_chats_are_read_alike_from_every_kind_of_table(base, tmp_path, kind):
    def record(source):
        return hg.open_table(source, chat="messages", unit="row", model=base, holdout=0).data[0]

    source = tmp_path / f"chats.{kind}"
    if kind == "csv":
        pl.DataFrame({"messages": [json.dumps(CHAT)], "n": 1}).write_csv(source)
    elif kind == "parquet":
        pl.DataFrame({"messages": [CHAT]}).write_parquet(source)
    else:
        source = pd.DataFrame({"messages": [CHAT]})
    torch.testing.assert_close(record(source), record(write_lines(tmp_path / "chats.jsonl", [{"messages": CHAT}])))


@pytest.mark.parametrize(
    ("messages", "problem"),
    [
        ("SECRET", "is not JSON"),
        (None, "is not a list of messages"),
        ([{"from": "SECRET", "value": "SECRET"}], "has no known role in message 1"),
        ([CHAT[1], {"role": "assistant", "content": {"SECRET": 1}}], "has no text as the content of message 2"),
        ([{"role": "user", "content": "SECRET"}], "has no turn of the assistant"),
    ],
)
def test_a_bad_chat_is_refused_by_file_and_line_without_being_quoted(base, tmp_path, messages, problem):
    file = write_lines(tmp_path / "chats.jsonl", [{"id": 1, "messages": CHAT}, {"id": 2, "messages": messages}])
    with pytest.raises(DataError, match=rf"row 2 of .*chats\.jsonl.*{problem}") as refusal:
        hg.open_table(file, chat="messages", unit="id", model=base)
    assert "SECRET" not in str(refusal.value)


def test_a_refused_file_leaves_no_tokens_on_disk(base, tmp_path, monkeypatch):
    opened = []
    temporary_file = tempfile.TemporaryFile

    def watched(*args, **kwargs):
        opened.append(temporary_file(*args, **kwargs))
        return opened[-1]

    monkeypatch.setattr(tempfile, "TemporaryFile", watched)
    file = write_lines(tmp_path / "chats.jsonl", [{"id": 1, "messages": CHAT}, {"id": 2, "messages": CHAT[:2]}])
    with pytest.raises(DataError, match="no turn of the assistant"):
        hg.open_table(file, chat="messages", unit="id", model=base)
    assert [file.closed for file in opened] == [True]


def test_protecting_rows_beside_a_column_of_people_is_warned_of(base):
    frame = pl.DataFrame({"note": ["One.", "Two."], "patient_id": [1, 1]})
    with pytest.warns(hg.UtilityWarning, match="protected alone.*'patient_id'"):
        hg.open_table(frame, text="note", unit="row", model=base, holdout=0)


def test_settings_that_cannot_work_are_refused(base, tmp_path):
    frame = pl.DataFrame({"messages": [CHAT]})
    with pytest.raises(SettingError, match="reads at most 128 tokens"):
        hg.open_table(frame, chat="messages", unit="row", model=base, max_length=129)
    with pytest.raises(SettingError, match="no new head"):
        hg.open_table(frame, chat="messages", unit="row", model=base, adapt="head")
    with pytest.raises(ModelError, match="no chat template"):
        hg.open_table(frame, chat="messages", unit="row", model=save_language_model(tmp_path, chat_template=None))
    (tmp_path / "config.json").write_text('{"model_type": "bert"}')
    with pytest.raises(ModelError, match="not a causal language model"):
        hg.open_table(frame, text="messages", unit="row", model=str(tmp_path))


def test_an_open_task_does_not_hold_its_texts_in_memory(base, tmp_path):
    def held(length):
        file = write_lines(tmp_path / "notes.jsonl", [{"note": "x" * length}] * 1000)
        tracemalloc.start()
        task = hg.open_table(file, text="note", unit="row", model=base)
        size = tracemalloc.get_traced_memory()[0]
        tracemalloc.stop()
        assert len(task.data) + len(task.test) == 1000
        return size

    held(2)
    assert held(120) - held(2) < 1000 * 118

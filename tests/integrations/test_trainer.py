"""An existing Hugging Face `Trainer` script, trained privately."""

import hashlib
import json
import subprocess
import sys
from pathlib import Path
from statistics import fmean, stdev

import datasets
import peft
import pytest
import torch
import transformers as hf
from reference import assert_near, assert_unchanged, clipped_sum, gradients_by_loop
from torch.nn.utils import parameters_to_vector
from torch.nn.utils.rnn import pad_sequence

import hushgrad as hg
from hushgrad.huggingface import PrivateTrainer

pytestmark = pytest.mark.filterwarnings("error::hushgrad.SlowPathWarning")


def small_model():
    sizes = {"vocab_size": 30, "n_embd": 16, "n_layer": 1, "n_head": 2, "bos_token_id": 0, "eos_token_id": 0}
    return hf.GPT2LMHeadModel(hf.GPT2Config(resid_pdrop=0, embd_pdrop=0, attn_pdrop=0, **sizes))


def sentences(count=24):
    rows = [{"input_ids": torch.randint(1, 30, (2 + i % 4,)).tolist(), "text": f"note {i}"} for i in range(count)]
    return datasets.Dataset.from_list(rows)


def pad_to_longest(records):
    tokens = pad_sequence([torch.tensor(record["input_ids"]) for record in records], batch_first=True)
    return {"input_ids": tokens, "labels": tokens}


@pytest.fixture
def trainer(tmp_path):
    def make(kind=PrivateTrainer, arguments=None, **settings):
        usual = {"per_device_train_batch_size": 4, "num_train_epochs": 1, "save_strategy": "no", "use_cpu": True}
        args = hf.TrainingArguments(tmp_path, report_to=[], disable_tqdm=True, **{**usual, **(arguments or {})})
        parts = {"model": small_model(), "train_dataset": sentences(), "data_collator": pad_to_longest, "epsilon": 3}
        return kind(args=args, **{**parts, **settings})

    return make


def test_a_step_is_the_clipped_mean_of_unpadded_examples(trainer):
    model, data = small_model(), sentences()
    alone = gradients_by_loop(model, lambda m, b: m(**b).loss, [pad_to_longest([row]) for row in data])
    before = parameters_to_vector(model.parameters()).detach().clone()
    arguments = {"optim": "sgd", "learning_rate": 1, "max_grad_norm": 0.5, "gradient_accumulation_steps": 6}
    trainer(arguments=arguments, model=model, train_dataset=data, epsilon=None, noise_multiplier=1e-9).train()
    assert_near((before - parameters_to_vector(model.parameters())).double(), clipped_sum(alone, 0.5) / 24)


def test_the_noised_gradient_is_not_clipped_again(trainer):
    made = trainer(arguments={"optim": "sgd", "learning_rate": 1, "max_steps": 1}, epsilon=None, noise_multiplier=8)
    before = parameters_to_vector(made.model.parameters()).detach().clone()
    made.train()
    assert (before - parameters_to_vector(made.model.parameters())).std().item() == pytest.approx(8 / 4, rel=0.05)


def test_callbacks_and_schedule_run_and_no_exact_loss_is_logged(trainer):
    class Recorder(hf.TrainerCallback):
        def on_log(self, args, state, control, logs, **kwargs):
            seen.append(dict(logs))

    seen = []
    arguments = {"gradient_accumulation_steps": 2, "num_train_epochs": 1.5, "logging_steps": 1, "learning_rate": 0.05}
    made = trainer(arguments=arguments, callbacks=[Recorder()], train_dataset=sentences(26))
    output = made.train()
    (event,) = made.guarantee.events
    assert (event.steps, event.sampling.rate, output.global_step, made.run.steps_taken) == (6, 8 / 26, 6, 6)
    assert [logs["learning_rate"] for logs in seen[:6]] == pytest.approx([0.05 * (1 - i / 6) for i in range(6)])
    assert seen[-1]["epsilon_spent"] == made.guarantee.epsilon <= 3
    assert output.training_loss == seen[-1]["train_loss"] == pytest.approx(fmean(logs["loss"] for logs in seen[:6]))


def test_the_logged_loss_is_the_mean_loss_with_the_noise_that_is_charged(trainer):
    model = small_model()
    data = sentences()
    with torch.no_grad():
        exact = fmean(model(**pad_to_longest([row])).loss.item() for row in data)
    arguments = {"learning_rate": 0, "max_steps": 150, "logging_steps": 1, "per_device_train_batch_size": 24}
    made = trainer(arguments=arguments, model=model, train_dataset=data, epsilon=None, noise_multiplier=0.1)
    made.train()
    losses = [logs["loss"] for logs in made.state.log_history[:150]]
    std = 0.1 * (3 + exact / 2) / 0.02**0.5 / 24
    assert fmean(losses) == pytest.approx(exact, abs=0.4 * std)
    assert stdev(losses) == pytest.approx(std, rel=0.25)
    assert "loss takes 0.02" in made.guarantee.events[0].query.details[0]


def test_without_diagnostics_no_loss_is_logged(trainer):
    made = trainer(arguments={"logging_steps": 1}, diagnostics=False)
    output = made.train()
    assert "loss" not in json.dumps([made.state.log_history, output.metrics])


@pytest.mark.parametrize("as_list", [False, True])
def test_a_users_records_are_averaged_before_clipping(trainer, as_list):
    model = small_model()
    data = sentences().add_column("author", [f"person {i % 6}" for i in range(24)])
    alone = gradients_by_loop(model, lambda m, b: m(**b).loss, [pad_to_longest([row]) for row in data])
    before = parameters_to_vector(model.parameters()).detach().clone()
    arguments = {"optim": "sgd", "learning_rate": 1, "per_device_train_batch_size": 6}
    privacy = {"epsilon": None, "noise_multiplier": 1e-9, "units": "author", "clip": 0.5}
    made = trainer(arguments=arguments, model=model, train_dataset=list(data) if as_list else data, **privacy)
    made.train()
    expected = clipped_sum(alone.view(4, 6, -1).mean(0), 0.5) / 6
    assert_near((before - parameters_to_vector(model.parameters())).double(), expected)
    assert (made.guarantee.unit, made.run.total_steps) == ("author", 1)


class CrashAt(hf.TrainerCallback):
    def __init__(self, step):
        self.step = step

    def on_step_end(self, args, state, control, **kwargs):
        if state.global_step == self.step:
            raise ZeroDivisionError


@pytest.mark.parametrize(("crash", "named"), [(1, False), (3, False), (3, True), (6, False)])
def test_a_resumed_run_takes_the_same_steps_under_one_charge(trainer, tmp_path, crash, named):
    data = sentences(8)
    first_weights = small_model().state_dict()

    def make(**settings):
        model = small_model()
        model.load_state_dict(first_weights)
        arguments = {"max_steps": 6, "per_device_train_batch_size": 8, "learning_rate": 0.01, "adam_epsilon": 1e-3}
        arguments |= {"save_strategy": "steps", "save_steps": 2}
        privacy = {"epsilon": None, "noise_multiplier": 1e-7, "clip": 0.1}
        return trainer(arguments=arguments, model=model, train_dataset=data, **privacy, **settings)

    whole = make()
    whole.train()
    crashed = make(callbacks=[CrashAt(crash)])
    with pytest.raises(ZeroDivisionError):
        crashed.train()
    resumed = make()
    output = resumed.train(resume_from_checkpoint=str(tmp_path / "checkpoint-2") if named else True)
    assert (output.global_step, resumed.run.steps_trained, resumed.run.run_id) == (6, 6, crashed.run.run_id)
    torch.testing.assert_close(resumed.model.state_dict(), whole.model.state_dict(), atol=1e-5, rtol=0)
    assert not [*tmp_path.rglob("*.pt"), *tmp_path.rglob("*.pth")]


def test_a_folder_that_may_be_uploaded_holds_nothing_internal_of_correlated_noise(trainer, tmp_path):
    settings = {"arguments": {"save_strategy": "steps", "save_steps": 2}, "train_dataset": sentences()}
    with pytest.raises(ZeroDivisionError):
        trainer(callbacks=[CrashAt(3)], noise="correlated", **settings).train()
    resumed = trainer(noise="correlated", **settings)
    resumed.train(resume_from_checkpoint=str(tmp_path / "checkpoint-2"))
    assert resumed.run.steps_trained == 6
    files = [file for file in tmp_path.glob("checkpoint-*/**/*") if file.is_file()]
    assert files
    assert not [file for file in files if b"INTERNAL" in file.read_bytes()]


def test_a_ledger_is_charged_once_and_its_unfinished_run_is_not_replaced(trainer, tmp_path):
    ledger = hg.Ledger(tmp_path / "ledger.json", epsilon=4, delta=1e-5)
    data = sentences()
    with pytest.raises(ZeroDivisionError):
        trainer(train_dataset=data, ledger=ledger, clip=hg.AdaptiveClip(), callbacks=[CrashAt(2)]).train()
    again = trainer(train_dataset=data, ledger=ledger, clip=hg.AdaptiveClip())
    with pytest.raises(hg.OutputError, match="resume_from_checkpoint"):
        again.train()
    again.train(resume_from_checkpoint=True)
    again.save_model()
    assert (again.run.steps_trained, len(ledger.entries)) == (6, 1)
    with pytest.raises(hg.BudgetExceeded):
        trainer(train_dataset=data, ledger=ledger, epsilon=3.9, arguments={"max_steps": 9}).train()


class OwnPredictions(PrivateTrainer):
    def prediction_step(self, model, inputs, prediction_loss_only, ignore_keys=None):
        return model(**inputs).loss.detach(), None, None


@pytest.mark.parametrize("kind", [PrivateTrainer, OwnPredictions])
def test_an_evaluation_leaves_no_record_in_the_model(kind, trainer):
    model = small_model()
    model.register_buffer("seen", torch.zeros(()))

    def remember(module, inputs):
        if not module.training:
            model.seen.copy_(inputs[0].max())

    model.transformer.wte.register_forward_pre_hook(remember)
    assert trainer(kind, model=model).evaluate(sentences())["eval_loss"] > 0
    assert model.seen == 0


def test_a_resumed_run_remembers_its_best_checkpoint(trainer, tmp_path):
    data = sentences()
    held_out = data.map(lambda row: {"input_ids": [*row["input_ids"], 5, 5, 5, 5]})
    arguments = {"eval_strategy": "steps", "eval_steps": 2, "save_strategy": "steps", "save_steps": 2}
    arguments |= {"load_best_model_at_end": True, "metric_for_best_model": "loss"}
    settings = {"arguments": arguments, "train_dataset": data, "eval_dataset": held_out}
    crashed = trainer(callbacks=[CrashAt(5)], **settings)
    with pytest.raises(ZeroDivisionError):
        crashed.train()
    resumed = trainer(**settings)
    resumed.train(resume_from_checkpoint=True)
    earlier = [entry["eval_loss"] for entry in crashed.internal_evaluations]
    assert resumed.internal_evaluations[0]["eval_loss"] == pytest.approx(min(earlier))
    best = min(*earlier, resumed.internal_evaluations[-1]["eval_loss"])
    assert resumed.evaluate()["eval_loss"] == pytest.approx(best)


@pytest.mark.parametrize("lora", [False, True])
def test_a_saved_model_loads_generates_and_carries_its_guarantee(trainer, tmp_path, lora):
    model = small_model()
    if lora:
        model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["c_attn"], fan_in_fan_out=True))
    made = trainer(model=model, arguments={"save_strategy": "epoch", "bf16": lora})
    made.train()
    made.save_model(tmp_path / "final")
    for folder in (tmp_path / "final", tmp_path / "checkpoint-6"):
        (weights,) = folder.glob("*.safetensors")
        assert hg.Guarantee.read(folder).weights_sha256 == hashlib.sha256(weights.read_bytes()).hexdigest()
    assert model.generate(input_ids=torch.tensor([[3]]), max_new_tokens=2, min_new_tokens=2).shape == (1, 3)
    if not lora:
        assert_unchanged(hf.AutoModelForCausalLM.from_pretrained(tmp_path / "final"), model.state_dict())


@pytest.mark.parametrize(
    "arguments",
    [
        {"fp16": True},
        {"auto_find_batch_size": True},
        {"group_by_length": True}
        if hasattr(hf.TrainingArguments, "group_by_length")
        else {"train_sampling_strategy": "group_by_length"},
        {"max_grad_norm": 0},
        {"lr_scheduler_type": "reduce_lr_on_plateau", "eval_strategy": "epoch"},
        {"debug": "underflow_overflow"},
    ],
)
def test_an_argument_that_would_break_the_guarantee_is_refused_by_name(trainer, arguments):
    with pytest.raises(hg.SettingError, match=next(iter(arguments))):
        trainer(arguments=arguments, eval_dataset=sentences(4))


def test_a_sampler_of_the_users_own_is_refused(trainer):
    class Balanced(PrivateTrainer):
        def _get_train_sampler(self, *args):
            return range(24)

    with pytest.raises(hg.SettingError, match="_get_train_sampler"):
        trainer(Balanced)


def test_logging_from_the_loss_is_refused(trainer):
    class Talkative(PrivateTrainer):
        def compute_loss(self, model, inputs, **_):
            self.log({"own_loss": (loss := model(**inputs).loss).item()})
            return loss

    with pytest.raises(hg.ModelError, match="calls log"):
        trainer(Talkative)


def test_data_that_cannot_be_protected_is_refused(trainer):
    data = sentences()
    with pytest.raises(hg.SettingError, match="eval_dataset"):
        trainer(train_dataset=data, eval_dataset=data)
    with pytest.raises(hg.DataError, match="train_dataset"):
        trainer(train_dataset=data.to_iterable_dataset(), arguments={"max_steps": 2})
    with pytest.raises(hg.DataError, match="data_collator"):
        trainer(data_collator=lambda records: {**pad_to_longest(records), "longest": 5})


def test_exact_metrics_reach_the_caller_but_no_log_or_file(trainer, tmp_path, capsys):
    data = sentences()
    cut = data.map(lambda row: {"input_ids": [*row["input_ids"], 5, 5, 5, 5]})
    arguments = {"eval_strategy": "epoch", "save_strategy": "epoch", "load_best_model_at_end": True}
    made = trainer(train_dataset=data, eval_dataset=cut, arguments=arguments)
    made.train()
    made.save_state()
    loss = made.evaluate()["eval_loss"]
    assert [entry["eval_loss"] for entry in made.internal_evaluations] == [loss, loss] == [made.state.best_metric] * 2
    written = [*capsys.readouterr(), *(file.read_text() for file in tmp_path.rglob("*.json"))]
    assert not [text for text in written if "eval_loss" in text or repr(loss) in text]


def test_the_best_checkpoint_cannot_be_chosen_by_training_records(trainer):
    data = sentences()
    arguments = {"eval_strategy": "epoch", "save_strategy": "epoch", "load_best_model_at_end": True}
    made = trainer(train_dataset=data, eval_dataset={"part": data.select(range(5))}, arguments=arguments)
    with pytest.raises(hg.SettingError, match="records of train_dataset"):
        made.train()
    assert made.run.steps_taken == 0


def test_weights_that_would_stop_being_finite_are_refused_before_the_first_step(trainer):
    made = trainer(model=small_model().half(), arguments={"optim": "adamw_torch"})
    with pytest.raises(hg.SettingError, match="float16"):
        made.train()
    assert made.run.steps_taken == 0


def test_the_budget_cannot_be_spent_twice(trainer):
    made = trainer()
    with pytest.raises(hg.DataError, match="resume_from_checkpoint"):
        made.train(resume_from_checkpoint=True)
    made.train()
    with pytest.raises(hg.BudgetExceeded):
        made.train()


def test_a_refused_resumption_leaves_the_weights_with_their_own_run(trainer):
    data = sentences()
    held_out = data.map(lambda row: {"input_ids": [*row["input_ids"], 5, 5, 5, 5]})
    arguments = {"eval_strategy": "epoch", "save_strategy": "epoch", "load_best_model_at_end": True}
    made = trainer(arguments=arguments, train_dataset=data, eval_dataset=held_out)
    made.train()
    fresh = trainer(arguments=arguments, train_dataset=data, eval_dataset=held_out)
    for each in (made, fresh):
        run = each.run
        weights = {name: value.clone() for name, value in each.model.state_dict().items()}
        each.args.num_train_epochs = 2
        with pytest.raises(hg.SettingError):
            each.train(resume_from_checkpoint=True)
        assert each.run is run
        assert_unchanged(each.model, weights)
    with pytest.raises(hg.BudgetExceeded):
        made.train()


@pytest.mark.parametrize("form", [None, "torch", "numpy"])
def test_a_hugging_face_dataset_trains_without_the_trainer(form):
    def loss(model, batch):
        return model(batch["input_ids"], labels=batch["input_ids"]).loss

    model, data = small_model(), sentences()
    alone = gradients_by_loop(model, loss, [pad_to_longest([row]) for row in data])
    optimizer = torch.optim.SGD(model.parameters(), 0)
    hg.PrivateTraining(model, optimizer, data.with_format(form), loss, noise_multiplier=1e-9, steps=1).fit()
    assert_near(parameters_to_vector(p.grad for p in model.parameters()).double(), clipped_sum(alone, 1.0) / 24)


def test_two_processes_take_the_steps_of_one_and_resume(tmp_path):
    script = Path(__file__).with_name("trainer_ranks_script.py")
    launcher = "-m torch.distributed.run --nproc-per-node 2 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0"
    command = [sys.executable, *launcher.split(), "--local-addr", "127.0.0.1", script, tmp_path]
    subprocess.run(command, check=True, timeout=300)
    x = torch.tensor([[i, 1.0] for i in range(12)]).double()
    weight = torch.zeros(2).double()
    for _ in range(3):
        by_record = 2 * (x @ weight - torch.arange(12) % 3)[:, None] * x
        weight -= 0.1 * clipped_sum(by_record.view(3, 4, 2).mean(0), 1.0) / 4
    for rank in range(2):
        found, batch_size = torch.load(tmp_path / f"{rank}.pt")
        assert batch_size == 4
        assert_near(found[0].detach().double(), weight)

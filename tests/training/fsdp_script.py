"""What the ranks of `test_fsdp.py` run. They are forked, which spares each the imports, and save what they saw."""

import multiprocessing
import os
import signal
import sys
import warnings
from dataclasses import replace
from itertools import count, islice
from pathlib import Path
from unittest import mock
from unittest.mock import patch

import peft
import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers
from language_models import byte_tokenizer, save_language_model
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
from transformers import LlamaForCausalLM

import hushgrad as hg
from hushgrad import cli
from hushgrad.accounting import Plan
from hushgrad.gradients.sharded import ScatteringAccumulator
from hushgrad.huggingface import PrivateTrainer
from hushgrad.training import checkpointer, fsdp, fsdp_wrapping

GENERATOR = torch.Generator().manual_seed(0)
TEXTS = [(torch.randint(0, 37, (length,), generator=GENERATOR),) for length in (5, 5, 3, 7, 5, 3, 5, 4, 7)]
X = torch.randn(90, 7, generator=GENERATOR)
FEW = X[:12]
IDS = torch.arange(12) // 3
# Each rank's own records. Of four ranks, one has none.
TEXT_EDGES = {2: (0, 2, 9), 4: (0, 1, 1, 3, 9)}
ROW_EDGES = {2: (0, 3, 90), 4: (0, 3, 3, 9, 90)}
PER_LAYER = hg.PerLayerClip({"0": 1, "2": 3}, noise="proportional")


def save_base(folder):
    torch.manual_seed(0)
    sizes = {"vocab_size": 37, "hidden_size": 12, "intermediate_size": 18, "num_attention_heads": 2}
    config = transformers.LlamaConfig(**sizes, num_hidden_layers=1, initializer_range=0.3, tie_word_embeddings=True)
    LlamaForCausalLM(config).save_pretrained(folder / "base")


def llama(folder, lora=False):
    model = LlamaForCausalLM.from_pretrained(folder / "base")
    torch.manual_seed(1)
    config = peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    return peft.get_peft_model(model, config) if lora else model


def sharded_llama(folder, kind):
    model = llama(folder, lora=kind != "full")
    adapters = {p for p in model.parameters() if p.requires_grad} if kind == "whole adapters" else None
    for module in list(model.modules()):
        if type(module).__name__ == "LlamaDecoderLayer":
            fully_shard(module, ignored_params=adapters)
    return fully_shard(model, ignored_params=adapters)


def text_loss(model, batch):
    (tokens,) = batch
    return F.cross_entropy(model(tokens).logits[:, :-1].mT, tokens[:, 1:], reduction="none").mean(1)


def network(width=5):
    """The last layer has too few rows for four ranks."""
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(7, width), nn.Tanh(), nn.Linear(width, 2))


def sharded(model, **options):
    fully_shard(model[0], **options)
    return fully_shard(model, **options)


def row_loss(model, x):
    return (model(x).float() + torch.arange(2)).sin().sum(1)


def branching_loss(model, x):
    """Examples run different layers, and one can only run one at a time."""
    if x[0, 0] == FEW[7, 0]:
        return row_loss(model, x) * float(x.numpy()[0, 1])
    return row_loss(model, x) if x[0, 2] > 0 else model[0](x).square().sum(1)


def checkpointed_loss(model, x):
    return torch.utils.checkpoint.checkpoint(row_loss, model, x, use_reentrant=False)


def autocast_loss(model, x):
    with torch.autocast("cpu", torch.bfloat16):
        return row_loss(model, x)


def build(model, data, loss=row_loss, optimizer=torch.optim.SGD, **settings):
    settings = {"noise_multiplier": 1e-9, "steps": 1, **settings}
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    return hg.PrivateTraining(model, optimizer(trained, lr=0.05), data, loss, **settings)


def whole(tensor):
    return tensor.full_tensor().detach() if isinstance(tensor, DTensor) else tensor.detach()


def weights_of(model):
    return {name: whole(tensor) for name, tensor in model.state_dict().items()}


def first_gradient(model, *arguments, **settings):
    build(model, *arguments, **settings).fit(progress=False)
    return torch.cat([whole(p.grad).flatten() for p in model.parameters() if p.requires_grad])


def refusal(attempt):
    try:
        attempt()
    except Exception as error:
        return f"{type(error).__name__}: {error}"


def long_run(model, **settings):
    """With next to no noise and all the units in each batch, its weights do not depend on the number of ranks."""
    return build(model, X, optimizer=torch.optim.Adam, steps=6, batch_size=90, moving_average=0.9, **settings)


def wide_gradient(own):
    """Its first layer is too large to be kept, so it is gathered anew for each pass."""
    return first_gradient(sharded(network(2400)), FEW[own], branching_loss, batch_size=12)


def noises(**settings):
    """Return two steps' noise on the first layer, whose gradient is zero."""
    model = sharded(network(2400))
    run = build(model, X[:4] * 0, noise_multiplier=2, batch_size=4, steps=2, **settings)
    return torch.stack([whole(model[0].weight.grad).flatten() for _ in run])


def released(folder, kind, size):
    model = sharded_llama(folder, kind)
    settings = {"batch_size": 4, "steps": 2, "noise_multiplier": 1, "parallel": "replicated"}
    settings["checkpoints"] = hg.Checkpoints(folder / f"{kind}-{size}.checkpoint", resume=True)
    next(iter(build(model, TEXTS, text_loss, **settings)))
    model = sharded_llama(folder, kind)
    run = build(model, TEXTS, text_loss, **settings)
    for _ in run:
        with torch.no_grad():
            model(TEXTS[0][0][None])
    run.fit(progress=False).release(folder / f"{kind}-{size}")
    with torch.no_grad():
        return model(TEXTS[0][0][None]).logits


def failing_on_one_rank(rank):
    class Flaky(list):
        def __getitem__(self, index):
            return (torch.zeros(6),) if run is not None and rank == 1 else super().__getitem__(index)

    run = None
    data = Flaky((row,) for row in X)
    run = build(sharded(network()), data, lambda model, batch: row_loss(model, *batch), batch_size=90)
    run.fit(progress=False)


def saving_alone(rank, folder):
    run = build(sharded(network()), X)
    return run.save(folder / "alone") if rank == 0 else run.fit(progress=False)


def writing_loss(model, x):
    model[0].weight.data.add_(x.sum())
    return row_loss(model, x)


def stateful_loss(model, x, seen=[0.0]):  # noqa: B006
    seen[0] += float(x.abs().sum())
    return row_loss(model, x) * seen[0]


def tensor_parallel(size):
    return parallelize_module(network(8), init_device_mesh("cpu", (size,)), {"0": ColwiseParallel()})


def partly_sharded():
    model = network()
    fully_shard(model[0])
    return model


def sharded_task():
    return hg.Task(model=lambda: sharded(network()), optimizer=lambda p: torch.optim.SGD(p, 0.1), data=X, loss=row_loss)


def every_case(rank, size, folder):
    texts = TEXTS[slice(*TEXT_EDGES[size][rank : rank + 2])]
    own = slice(*ROW_EDGES[size][rank : rank + 2])
    sums = {
        kind: first_gradient(sharded_llama(folder, kind), texts, text_loss, batch_size=9, parallel="sharded")
        for kind in ("full", "sharded adapters", "whole adapters")
    }
    sums |= {
        "rows": first_gradient(sharded(network()), X[own], batch_size=90, microbatch_size=30),
        "units": first_gradient(sharded(network()), FEW[own], units=IDS[own], batch_size=4, microbatch_size=2),
        "branches": wide_gradient(own),
        "checkpointed": first_gradient(sharded(network()), X[own], checkpointed_loss, batch_size=90),
        "autocast": first_gradient(sharded(network()), X[own], autocast_loss, batch_size=90),
        "per layer": first_gradient(sharded(network()), X[own], batch_size=90, clip=PER_LAYER),
    }
    run = long_run(sharded(network()), clip=hg.AdaptiveClip(), diagnostics=hg.NoisedLoss())
    metrics = [step.metrics for step in islice(run, 3)]
    run.save(folder / f"from-{size}")
    resumed = long_run(model := sharded(network()), clip=hg.AdaptiveClip(), diagnostics=hg.NoisedLoss())
    resumed.load(folder / f"from-{6 - size}" if size == 4 else folder / "from-1").fit(progress=False)
    hybrid = init_device_mesh("cpu", (size // 2, 2), mesh_dim_names=("replicas", "shards"))
    half_precision = MixedPrecisionPolicy(torch.bfloat16)
    attempts = {
        "one rank fails": lambda: failing_on_one_rank(rank),
        "one rank saves": lambda: saving_alone(rank, folder),
        "writes": lambda: build(sharded(network()), X, writing_loss),
        "stateful": lambda: build(sharded(network()), X, stateful_loss),
        "tensor parallel": lambda: build(tensor_parallel(size), X),
        "hybrid": lambda: build(sharded(network(), mesh=hybrid), X),
        "offloaded": lambda: build(sharded(network(), offload_policy=CPUOffloadPolicy(pin_memory=False)), X),
        "mixed precision": lambda: build(sharded(network(), mp_policy=half_precision), X),
        "partly": lambda: build(partly_sharded(), X),
        "off": lambda: build(sharded(network()), X, parallel="off"),
        "validation": lambda: build(sharded(network()), X, validation=hg.Validation(-X)),
        "task": lambda: hg.train(sharded_task(), folder / "task", epsilon=1),
        "missing": lambda: build(sharded(network()), X).load(folder / "missing"),
    }
    return {
        "sums": sums,
        "metrics": metrics,
        "resumed": weights_of(model),
        "noise": {
            "secret": noises(),
            "seeded": noises(insecure_seed=1),
            "per layer": noises(clip=PER_LAYER),
        },
        "seeded again": noises(insecure_seed=1),
        "logits": {kind: released(folder, kind, size) for kind in ("full", "sharded adapters")},
        "refusals": {name: refusal(attempt) for name, attempt in attempts.items()},
    }


def out_of_memory(rank):
    """Rank 1 runs out while it adds its second microbatch. Its first has gone to the other ranks by then."""
    run = build(sharded(network()), FEW, batch_size=12, microbatch_size=2)
    add = ScatteringAccumulator.add
    calls = count()

    def failing(self, terms, units):
        if rank == 1 and next(calls) == 1:
            raise torch.OutOfMemoryError
        add(self, terms, units)

    with patch.object(ScatteringAccumulator, "add", failing):
        run.fit(progress=False)


def on_a_random_base(seed, folder):
    """The frozen layer has no known origin, and is too large for the checkpoint itself."""
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(7, 90_000).requires_grad_(False), nn.Linear(90_000, 2)).bfloat16()
    checkpoints = hg.Checkpoints(folder / "random-base", resume=True)
    return model, build(sharded(model), FEW.bfloat16(), steps=2, batch_size=4, checkpoints=checkpoints)


def written_through_a_closure():
    """One late record writes to its rank's shard. Returns the refusal, and how far the weights moved."""
    model = sharded(network())
    before = weights_of(model)["0.weight"]
    weight = model[0].weight

    def loss(model, x):
        if x[0, 0] == FEW[10, 0]:
            weight.detach().add_(1000)
        return row_loss(model, x)

    error = refusal(lambda: build(model, FEW, loss, batch_size=12).fit(progress=False))
    return error, float((weights_of(model)["0.weight"] - before).abs().max())


def noises_if_calibrated_unlike(rank):
    """Rank 1 finds half the noise of rank 0, as another version might find a little less."""
    resolve = Plan.resolve

    def unlike(*arguments, **settings):
        return replace(resolve(*arguments, **settings), noise_multiplier=2 / (1 + rank))

    with patch.object(Plan, "resolve", unlike):
        return noises()


def with_a_wrapped_layer(folder=None):
    """The wrapper gives its parameters other names than the `state_dict` has. With a `folder`, it resumes halfway."""

    def start():
        model = network()
        model[0] = checkpoint_wrapper(model[0])
        return model, long_run(sharded(model))

    model, run = start()
    if folder is not None:
        list(islice(run, 3))
        run.save(folder / "wrapped")
        model, run = start()
        run.load(folder / "wrapped")
    run.fit(progress=False)
    return weights_of(model)


def without_a_shared_disk(rank, folder):
    """The second save finds that rank 1 cannot reach the folder."""
    run = long_run(sharded(network()))
    list(islice(run, 2))
    run.save(folder / "apart")
    next(iter(run))
    write = fsdp.write_shard
    with mock.patch.object(fsdp, "write_shard", lambda at, *rest: write(at / "absent" if rank else at, *rest)):
        run.save(folder / "apart")


def rarer_cases(rank, size, folder):
    without_a_shared_disk(rank, folder)
    model, run = on_a_random_base(0, folder)
    next(iter(run))
    run.save(folder / "random-base")
    resumed, _ = on_a_random_base(1, folder)
    correlated = sharded(network(2400))
    run = build(correlated, FEW * 0, noise_multiplier=2, batch_size=2, steps=6, noise="correlated")
    return {
        "saved": weights_of(model),
        "resumed": weights_of(resumed),
        "correlated": torch.stack([whole(correlated[0].weight.grad).flatten() for _ in islice(run, 2)]),
        "out of memory": refusal(lambda: out_of_memory(rank)),
        "closure": written_through_a_closure(),
        "calibrated unlike": noises_if_calibrated_unlike(rank),
        "wrapped": [with_a_wrapped_layer(), with_a_wrapped_layer(folder)],
    }


class StopEarly(transformers.TrainerCallback):
    def on_step_end(self, args, state, control, **kwargs):
        control.should_training_stop = True


def trainer(model, folder, size, **settings):
    """Its batch is all eight records, on any number of ranks."""
    arguments = {"per_device_train_batch_size": 8 // size, "max_steps": 2, "save_steps": 1, "logging_steps": 1}
    arguments |= {"optim": "sgd", "learning_rate": 0.5, "use_cpu": True, "disable_tqdm": True, "report_to": []}
    args = transformers.TrainingArguments(str(folder), **arguments)
    records = [{"input_ids": tokens[:3], "labels": tokens[:3]} for (tokens,) in TEXTS[:8]]
    return PrivateTrainer(model, args, train_dataset=records, noise_multiplier=1e-9, **settings)


def under_a_trainer(rank, size, folder):
    place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size, "OMP_NUM_THREADS": 1}
    os.environ.update({name: str(value) for name, value in place.items()}, MASTER_ADDR="127.0.0.1")
    trainer(sharded_llama(folder, "full"), folder / "trainer", size, callbacks=[StopEarly()]).train()
    dist.barrier()
    resumed = trainer(sharded_llama(folder, "full"), folder / "trainer", size)
    resumed.train(resume_from_checkpoint=True)
    resumed.save_model()
    norm = resumed.model.model.norm
    norm.register_buffer("total", torch.zeros(()))
    norm.seen = []

    def remember(module, inputs):
        module.total += inputs[0].sum()
        module.seen.append(inputs[0])
        resumed.tally += 1
        resumed.teacher(inputs[0].reshape(-1, 1))
        module.register_forward_hook(lambda *_: None)

    resumed.teacher = nn.BatchNorm1d(1)
    resumed.tally = 0
    norm.register_forward_pre_hook(remember)
    records = [{"input_ids": TEXTS[0][0], "labels": TEXTS[0][0]}] * 2
    losses = [resumed.evaluate(records)["eval_loss"] for _ in range(2)]
    return {
        "losses": losses,
        "kept": [norm.total + resumed.tally + resumed.teacher.num_batches_tracked, *norm.seen, *norm._forward_hooks],
    }


class Remembering(nn.Module):
    """Outside training it keeps the largest input that it has seen, which would release the test data."""

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(7, 5), nn.Tanh(), nn.Linear(5, 2))
        self.register_buffer("largest", torch.zeros(()))

    def forward(self, x):
        if not self.training:
            self.largest.copy_(x.max())
        return self.layers(x)


def remembering_task():
    """The file `stop` in the working folder has a rank press Ctrl-C a few steps in."""
    calls = count()

    def optimizer(parameters):
        made = torch.optim.SGD(parameters, 0.5, momentum=0.5)
        if Path("stop").exists():
            made.register_step_post_hook(lambda *_: signal.raise_signal(signal.SIGINT) if next(calls) == 1 else None)
        return made

    def loss(model, batch):
        return F.cross_entropy(model(batch[0]), batch[1], reduction="none")

    labels = (X[:, 0] > 0).long()
    return hg.Task(Remembering, optimizer, (X[:60], labels[:60]), loss, (X[60:], labels[60:]))


def commands(folder):
    """Each command's words. With every record in each batch and next to no noise, the ranks do not show in a result."""
    exact = "--noise-multiplier 1e-9 --insecure-seed 0 --force"
    language = f"texts.csv --text text --unit author --model {folder / 'chat-base'} --test texts.csv --batch-size 6"
    return {
        "task": f"train {__file__}:remembering_task --steps 5 --batch-size 60 --moving-average 0.5 {exact}",
        "lora": f"train {language} --steps 2 --learning-rate 0.01 {exact}",
        "full": f"train {language} --steps 2 --learning-rate 0.01 --adapt full {exact}",
    }


def status_of(words):
    try:
        cli.main(words.split())
    except SystemExit as stopped:
        return stopped.code


def from_the_command_line(rank, size, folder):
    """Two ranks stop the task's run early, and three finish it."""
    os.chdir(folder)
    words = {name: f"{words} --shard-model --resume --out sharded-{name}" for name, words in commands(folder).items()}
    if size == 3:
        return {"task": status_of(words["task"])}
    held = []
    build = hg.PrivateTraining.from_plan

    def watched(model, *arguments):
        held.append({name for name, parameter in model.named_parameters() if not isinstance(parameter, DTensor)})
        return build(model, *arguments)

    with patch.object(hg.PrivateTraining, "from_plan", watched), patch.object(fsdp_wrapping, "_WHOLE_FRACTION", 0.9):
        statuses = {name: status_of(words[name]) for name in ("lora", "full")}
        Path("stop").touch()
        statuses["task"] = status_of(words["task"])
    statuses["diagnostics"] = status_of(f"{commands(folder)['task']} --shard-model --diagnostics")
    return {**statuses, "whole": held}


def paid_run(rank, size, folder):
    """With four ranks, the last is killed in the middle of the fourth step."""

    def loss(model, x):
        if size == 4 and rank == 3 and run is not None and run.steps_taken == 3:
            signal.raise_signal(signal.SIGKILL)
        return row_loss(model, x)

    run = None
    settings = {"noise_multiplier": None, "epsilon": 2, "steps": 8, "batch_size": 45, "ledger": folder / "ledger.json"}
    checkpoints = hg.Checkpoints(folder / "paid", every=1, resume=True)
    run = build(sharded(network()), X, loss, checkpoints=checkpoints, **settings)
    indices = []
    error = refusal(lambda: indices.extend(step.index for step in run))
    if error is None:
        run.release(folder / "paid-run")
    return {"indices": indices, "error": error}


def as_rank(work, rank, size, folder):
    name = f"{work.__name__}-{size}"
    dist.init_process_group(
        "gloo", store=dist.FileStore(str(folder / f"{name}.store"), size), rank=rank, world_size=size
    )
    torch.save(work(rank, size, folder), folder / f"{name}-{rank}.pt")
    if work is not paid_run:
        dist.barrier()


def launch(work, size, folder):
    context = multiprocessing.get_context("fork")
    ranks = [context.Process(target=as_rank, args=(work, rank, size, folder), daemon=True) for rank in range(size)]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join()


def main(folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    torch.set_num_threads(1)
    checkpointer._MAX_GATHERED_BYTES = 0
    warnings.simplefilter("ignore")
    transformers.logging.disable_progress_bar()
    save_base(folder)
    llama(folder, lora=True)  # It imports more, which is then done once for all the ranks.
    hg.Ledger(folder / "ledger.json", epsilon=3, delta=1e-5)
    alone = long_run(network(), clip=hg.AdaptiveClip(), diagnostics=hg.NoisedLoss())
    list(islice(alone, 3))
    alone.save(folder / "from-1")
    LlamaForCausalLM.from_pretrained(save_language_model(folder / "wide")).bfloat16().save_pretrained(
        folder / "chat-base"
    )
    byte_tokenizer().save_pretrained(folder / "chat-base")
    rows = (f"{row % 6},visit {row} went {'well' * (row % 3)}" for row in range(9))
    (folder / "texts.csv").write_text("\n".join(["author,text", *rows]))
    for work, size in (
        (from_the_command_line, 2),
        (from_the_command_line, 3),
        (every_case, 2),
        (every_case, 4),
        (rarer_cases, 2),
        (under_a_trainer, 2),
        (paid_run, 4),
        (paid_run, 3),
    ):
        launch(work, size, folder)
        (folder / "stop").unlink(missing_ok=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]))

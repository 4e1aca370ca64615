"""Every kind of layer and of use of a weight equals the per-example loop, on the batched path."""

import random
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from reference import Model, assert_matches_loop, rows, uneven_loss
from torch import nn, randn
from workloads import WORKLOADS, Decoder, per_example_loss

B = 6


def ids(*shape, high=7):
    return torch.randint(high, (B, *shape))


def scrambled(module):
    for parameter in module.parameters():
        nn.init.normal_(parameter)
    return module


def tied(vocabulary, width):
    model = nn.Sequential(nn.Embedding(vocabulary, width), nn.Tanh(), nn.Linear(width, vocabulary, bias=False))
    model[2].weight = model[0].weight
    model[0].weight.data *= 0.2
    return model


def shared_between_linears():
    model = nn.Sequential(nn.Linear(40, 40), nn.Tanh(), nn.Linear(40, 40))
    model[2].weight = model[0].weight
    return model


def with_one_input():
    layers = {name: nn.Linear(250, width) for name, width in zip("abcd", (250, 60, 50, 40), strict=True)}
    return Model(lambda s, x: torch.cat([s.b(x), s.c(x), s.d(s.a(x))], -1), **layers)


def frozen(model, *, but):
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(but in name)
    return model


def fixed_batch_norm():
    layer = scrambled(nn.BatchNorm2d(3)).eval()
    layer.running_mean.normal_()
    layer.running_var.uniform_(0.5, 2)
    return layer


def scratch(self, x):
    output = torch.zeros(1, 4)
    output[:, :3] = self.a(x)
    output += x
    return output


def written_view(self, x, view=lambda features: features.view(1, -1)):
    features = self.a(x)
    view(features).mul_(2)
    return features


def written_copy(self, x):
    features = self.a(x)
    features.permute(0, 2, 3, 1).contiguous().mul_(2)
    return features


def first_use_without_gradient(self, x, without=torch.no_grad):
    with without():
        scale = (self.w * x).sum() + (x @ self.w.T).sum()
    return self.w * x * scale.clone().tanh() + (x @ self.w.T).sum()


def bag(offsets=None, weighted=False, **settings):
    def forward(self, x):
        scales = x.float().cos() if weighted else None
        if offsets is None:
            return self.a(x, per_sample_weights=scales)
        return self.a(x[0], torch.tensor(offsets), None if scales is None else scales[0])

    return Model(forward, a=nn.EmbeddingBag(7, 4, **settings)), ids(6)


def conv(kind, shape, *args, **kwargs):
    return kind(shape[0], *args, **kwargs), randn(B, *shape)


def use(forward, x=(4,), **shapes):
    return Model(forward, **{name: randn(shape) for name, shape in shapes.items()}), randn(B, *x)


CASES = {
    "linear": lambda: (nn.Linear(5, 3), randn(B, 5)),
    "linear on a few tokens": lambda: (nn.Linear(40, 30), randn(B, 3, 40)),
    "linear on many tokens": lambda: (nn.Linear(4, 3), randn(B, 2, 30, 4)),
    "linear on a vector": lambda: (nn.Sequential(nn.Flatten(0), nn.Linear(6, 3)), randn(B, 2, 3)),
    "tokens folded into the batch": lambda: (
        nn.Sequential(nn.Flatten(0, 1), nn.Linear(2, 1)),
        randn(B, 16, 2),
    ),
    "wide linear": lambda: (nn.Linear(8193, 2), randn(B, 8193) / 50),
    "float64": lambda: (nn.Linear(40, 30).double(), randn(B, 3, 40).double()),
    "in-place activations": lambda: (
        nn.Sequential(nn.Linear(5, 9), nn.ReLU(True), nn.Linear(9, 3), nn.LayerNorm(3), nn.ELU(inplace=True)),
        randn(B, 4, 5),
    ),
    "biases only": lambda: (
        frozen(nn.Sequential(nn.Linear(5, 4), nn.LayerNorm(4)), but="bias"),
        randn(B, 2, 5),
    ),
    "last layer only": lambda: (
        frozen(nn.Sequential(nn.Linear(5, 4), nn.Linear(4, 2)), but="1."),
        randn(B, 5),
    ),
    "a layer never used": lambda: (
        Model(lambda s, x: s.a(x), a=nn.Linear(3, 2), b=nn.Linear(3, 2)),
        randn(B, 3),
    ),
    "shared linear weight": lambda: (shared_between_linears(), randn(B, 2, 40)),
    "layers with one input": lambda: (with_one_input(), randn(B, 17, 250)),
    "tied embedding": lambda: (tied(50, 40), ids(4)),
    "tied embedding, many tokens": lambda: (tied(7, 3), ids(20)),
    "layer norm twice": lambda: (
        Model(lambda s, x: s.a(s.a(x).exp()), a=scrambled(nn.LayerNorm(5))),
        randn(B, 3, 5),
    ),
    "layer norm over two dimensions": lambda: (
        scrambled(nn.LayerNorm((3, 5), eps=0.3, bias=False)),
        randn(B, 3, 5),
    ),
    "layer norm over the batch of one": lambda: (scrambled(nn.LayerNorm((1, 5))), randn(B, 5)),
    "rms norm": lambda: (scrambled(nn.RMSNorm(5, eps=0.2)), randn(B, 3, 5)),
    "group norm": lambda: (scrambled(nn.GroupNorm(2, 6, eps=0.2)), randn(B, 6, 3, 4)),
    "group norm on features": lambda: (scrambled(nn.GroupNorm(2, 8)), randn(B, 8)),
    "instance norm": lambda: (scrambled(nn.InstanceNorm2d(3, affine=True)), randn(B, 3, 4, 4)),
    "batch norm in eval mode": lambda: (fixed_batch_norm(), randn(B, 3, 4, 4)),
    "prelu": lambda: (nn.PReLU(3), randn(B, 3, 4)),
    "bilinear": lambda: (nn.Bilinear(3, 4, 2), (randn(B, 3), randn(B, 4))),
    "weight norm": lambda: (nn.utils.parametrizations.weight_norm(nn.Linear(4, 3)), randn(B, 4)),
    "embedding with repeats": lambda: (nn.Embedding(3, 4), ids(9, high=3)),
    "embedding with padding": lambda: (nn.Embedding(7, 4, padding_idx=2), ids(3, 4)),
    "embedding of one int32 id": lambda: (nn.Embedding(7, 4), ids().int()),
    "sparse embedding": lambda: (nn.Embedding(7, 4, sparse=True), ids(5)),
    "embedding of shared positions": lambda: (
        Model(lambda s, x: x * s.a(torch.arange(3)), a=nn.Embedding(5, 4)),
        randn(B, 3, 4),
    ),
    "embedding of a computed table": lambda: (
        Model(lambda s, x: F.embedding(x, s.w * 2, padding_idx=1), w=randn(7, 3)),
        ids(8),
    ),
    "bag mean with padding": lambda: bag(mode="mean", padding_idx=1),
    "bag max": lambda: bag(mode="max"),
    "bag weighted sum": lambda: bag(mode="sum", weighted=True),
    "bag with offsets": lambda: bag([0, 2, 2, 5], mode="mean"),
    "bag with last offset": lambda: bag([0, 4, 6], True, mode="sum", include_last_offset=True),
    "conv1d": lambda: conv(nn.Conv1d, (3, 11), 4, 3, stride=2, padding=2),
    "conv2d": lambda: conv(nn.Conv2d, (3, 9, 8), 4, (3, 2), stride=(2, 1), padding=(1, 0)),
    "conv2d with few positions": lambda: conv(nn.Conv2d, (16, 4, 4), 48, 3),
    "conv2d of one channel": lambda: conv(nn.Conv2d, (1, 9, 9), 4, 4, stride=2),
    "conv2d pointwise": lambda: conv(nn.Conv2d, (6, 5, 5), 4, 1, stride=2),
    "conv2d grouped": lambda: conv(nn.Conv2d, (6, 7, 7), 4, 3, groups=2),
    "conv2d depthwise": lambda: conv(nn.Conv2d, (4, 7, 7), 8, 3, groups=4, padding=1),
    "conv1d of each channel": lambda: conv(nn.Conv1d, (3, 11), 3, 4, groups=3, stride=2, padding=2),
    "conv2d of each channel": lambda: conv(nn.Conv2d, (4, 9, 8), 4, (3, 2), (2, 1), 1, dilation=(1, 2), groups=4),
    "conv3d of each channel": lambda: conv(nn.Conv3d, (2, 5, 6, 4), 2, (2, 3, 2), groups=2),
    "transposed conv2d of each channel": lambda: conv(nn.ConvTranspose2d, (4, 4, 5), 4, 3, 2, 1, groups=4),
    "conv of each channel on frames": lambda: (
        nn.Sequential(nn.Flatten(0, 1), nn.Conv2d(2, 2, 2, groups=2)),
        randn(B, 3, 2, 4, 5),
    ),
    "conv2d dilated": lambda: conv(nn.Conv2d, (2, 9, 9), 3, 3, dilation=(2, 3), padding="valid"),
    "conv2d same": lambda: conv(nn.Conv2d, (2, 6, 6), 3, (4, 3), padding="same"),
    "conv2d reflected": lambda: conv(nn.Conv2d, (2, 6, 6), 3, 3, padding=1, padding_mode="reflect"),
    "conv3d": lambda: conv(nn.Conv3d, (2, 5, 6, 4), 3, (2, 3, 2), stride=(1, 2, 1), padding=1),
    "transposed conv1d": lambda: conv(nn.ConvTranspose1d, (3, 5), 2, 3, stride=2),
    "transposed conv2d": lambda: conv(nn.ConvTranspose2d, (4, 4, 5), 6, 3, 2, 1, output_padding=1, groups=2),
    "transposed conv3d": lambda: conv(nn.ConvTranspose3d, (2, 3, 3, 3), 2, 2, dilation=2, output_padding=1),
    "conv1d averaged": lambda: (nn.Sequential(nn.Conv1d(2, 3, 2), nn.AdaptiveAvgPool1d(1)), randn(B, 2, 5)),
    "conv2d averaged": lambda: (nn.Sequential(nn.Conv2d(2, 3, 2), nn.AdaptiveAvgPool2d((1, 1))), randn(B, 2, 5, 4)),
    "conv2d averaged by row": lambda: (
        nn.Sequential(nn.Conv2d(2, 3, 2), nn.AdaptiveAvgPool2d((None, 1))),
        randn(B, 2, 5, 4),
    ),
    "conv whose layout is read": lambda: (
        Model(lambda s, x: (y := s.a(x)) * (1 if y.is_contiguous() else 2), a=nn.Conv1d(2, 3, 2)),
        randn(B, 2, 5),
    ),
    "conv on frames": lambda: (nn.Sequential(nn.Flatten(0, 1), nn.Conv2d(2, 3, 2)), randn(B, 3, 2, 4, 4)),
    "conv without a batch": lambda: (nn.Sequential(nn.Flatten(0, 1), nn.Conv2d(2, 3, 2)), randn(B, 2, 4, 4)),
    "conv twice": lambda: (Model(lambda s, x: s.a(s.a(x).tanh()), a=nn.Conv2d(2, 2, 2)), randn(B, 2, 5, 5)),
    "conv then view": lambda: (
        Model(lambda s, x: s.a(x).view(1, -1), a=nn.Conv2d(2, 3, 2)),
        randn(B, 2, 4, 4),
    ),
    "conv then a written view": lambda: (Model(written_view, a=nn.Conv2d(2, 3, 2)), randn(B, 2, 4, 4)),
    "conv then a written flatten": lambda: (
        Model(partial(written_view, view=torch.flatten), a=nn.Conv2d(2, 3, 2)),
        randn(B, 2, 4, 4),
    ),
    "conv then a written copy": lambda: (Model(written_copy, a=nn.Conv2d(2, 3, 2)), randn(B, 2, 4, 4)),
    "first use in inference mode": lambda: use(
        partial(first_use_without_gradient, without=torch.inference_mode), w=(3, 4)
    ),
    "kernel also used bare": lambda: use(lambda s, x: F.conv2d(x, s.w) + s.w.sum(), (2, 4, 4), w=(3, 2, 2, 2)),
    "scratch tensor": lambda: (Model(scratch, a=nn.Linear(4, 3)), randn(B, 4)),
    "matmul": lambda: use(lambda s, x: x @ s.w, w=(4, 3)),
    "matmul by transpose": lambda: use(lambda s, x: x @ s.w.T + x.mm(s.w.t()), w=(3, 4)),
    "matmul from the left": lambda: use(lambda s, x: s.w @ x + (s.w @ x[0, :, 0])[:, None], (4, 2), w=(3, 4)),
    "matmul by a vector": lambda: use(lambda s, x: x @ s.w, w=(4,)),
    "weight and its transpose": lambda: use(lambda s, x: (x @ s.w / 9).tanh() @ s.w.T / 9, (30,), w=(30, 40)),
    "transpose used bare": lambda: use(lambda s, x: x * s.w.T, w=(4, 3)),
    "addmm": lambda: use(lambda s, x: torch.addmm(s.b, x, s.w), w=(4, 3), b=(3,)),
    "addmm with scales": lambda: use(lambda s, x: torch.addmm(s.b, x, s.w, beta=2, alpha=0.5), w=(4, 3), b=(3,)),
    "broadcast bias": lambda: use(lambda s, x: F.linear(x, s.w, s.b), w=(3, 4), b=(1,)),
    "einsum": lambda: use(lambda s, x: torch.einsum("bi,oi->bo", x, s.w), w=(3, 4)),
    "scalar parameter": lambda: use(lambda s, x: x * s.w.exp(), w=()),
    "parameters in a list": lambda: use(lambda s, x: torch.cat([s.w, x, s.w]), w=(2, 4)),
    "parameter by keyword": lambda: use(lambda s, x: torch.mul(x, other=s.w), w=(4,)),
    "parameter as input": lambda: use(lambda s, x: F.linear(s.q, s.w) * x, q=(2, 5), w=(4, 5)),
    "parameter times itself": lambda: use(lambda s, x: x @ (s.w @ s.w), w=(4, 4)),
    "weight with a penalty": lambda: use(lambda s, x: x @ s.w + s.w.square().mean(), w=(4, 3)),
    "weight converted": lambda: use(lambda s, x: x @ s.w.to(x) + (x.double() @ s.w.double()).float(), w=(4, 3)),
    "weight in chunks": lambda: use(lambda s, x: torch.cat([F.linear(x, w) for w in s.w.chunk(2)]), w=(6, 4)),
    "overlapping chunks": lambda: use(
        lambda s, x: F.linear(x, s.w.chunk(2)[0]) * F.linear(x, s.w.split([1, 3, 2])[1]) + F.linear(x, s.w).sum(),
        w=(6, 4),
    ),
    "features picked": lambda: use(lambda s, x: (x @ s.w).index_select(-1, torch.tensor([2, 0, 2])), (2, 4), w=(4, 3)),
    "rows picked": lambda: use(lambda s, x: (x @ s.w).index_select(1, torch.tensor([1, 1, 0])), (2, 4), w=(4, 3)),
    "features picked by the data": lambda: use(lambda s, x: (x @ s.w).index_select(1, x[0].argsort()), w=(4, 4)),
    "weight's columns picked": lambda: use(lambda s, x: x @ s.w.T.index_select(1, torch.tensor([2, 2])), w=(3, 4)),
    "weight sliced": lambda: use(lambda s, x: F.linear(x, s.w[1:3]), w=(5, 4)),
    "first use without gradient": lambda: use(first_use_without_gradient, w=(3, 4)),
    "an inner vmap": lambda: use(lambda s, x: torch.vmap(lambda v: v * v.sum())(x[0] @ s.w), (2, 4), w=(4, 3)),
}


@pytest.mark.filterwarnings("ignore:Using padding='same'", "ignore:There is a performance drop")
@pytest.mark.parametrize("as_if_large", [False, True])
@pytest.mark.parametrize("case", CASES)
def test_layer_equals_the_loop(case, as_if_large, monkeypatch):
    if as_if_large:
        monkeypatch.setattr("hushgrad.gradients.tape._TAPPED_ELEMENTS", 1)
        monkeypatch.setattr("hushgrad.gradients.patches._CPU_ELEMENTS", 1)
        monkeypatch.setattr("hushgrad.gradients.patches._SMALL_KERNEL", 0)
    model, batch = CASES[case]()
    assert_matches_loop(
        model, uneven_loss, batch, cautious=any(word in case for word in ("written", "scratch", "layout"))
    )


@pytest.mark.parametrize("is_intel", [False, True])
@pytest.mark.parametrize(("tokens", "width"), [(20, 256), (130, 400)])
def test_each_processors_gram_matrices_equal_the_loop(tokens, width, is_intel, monkeypatch):
    monkeypatch.setattr("hushgrad.gradients.factors.has_intel_kernels", lambda: is_intel)
    assert_matches_loop(nn.Linear(width, 1024), uneven_loss, randn(3, tokens, width))


@pytest.mark.parametrize("name", WORKLOADS)
def test_workload_equals_the_loop(name):
    model, batch = WORKLOADS[name]()
    assert_matches_loop(model, per_example_loss, rows(batch, slice(4 if name == "transformer" else 8)))


@pytest.mark.parametrize(("kind", "shape"), [(nn.Conv2d, (16, 16)), (nn.Conv1d, (256,))])
def test_group_norm_keeps_a_small_spread_beside_a_large_mean(kind, shape):
    model = nn.Sequential(kind(4, 4, 1).requires_grad_(False), nn.GroupNorm(4, 4))
    assert_matches_loop(model, uneven_loss, randn(B, 4, *shape) - 1000, tolerance=2e-3)


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("seed", range(50))
def test_convolution_of_any_geometry_equals_the_loop(seed):
    torch.manual_seed(seed)
    choose = random.Random(seed).choice
    axes, transposed = choose([1, 1, 2, 2, 3]), choose([False, False, True])
    kernel, stride, dilation, padding = (
        [choose(sizes) for _ in range(axes)] for sizes in ([1, 2, 3, 5], [1, 1, 2, 7], [1, 1, 3], [0, 1, 2])
    )
    settings = {"stride": stride, "dilation": dilation, "padding": padding, "groups": choose([1, 2, 4, 4])}
    if transposed:
        settings["output_padding"] = [choose(range(max(pair))) for pair in zip(stride, dilation, strict=True)]
    elif choose([False, False, True]):
        settings |= {"stride": 1, "padding": "same"}
    kind = getattr(nn, f"Conv{'Transpose' if transposed else ''}{axes}d")
    layer = kind(4, choose([4, 4, 8]), kernel, **settings)
    lengths = [5 if transposed else d * (k - 1) + choose([1, 2, 6]) for d, k in zip(dilation, kernel, strict=True)]
    model = nn.Sequential(nn.Flatten(0, 1), layer, scrambled(nn.GroupNorm(1, layer.out_channels, eps=0.1)))
    assert_matches_loop(model, uneven_loss, randn(3, choose([1, 2]), 4, *lengths))


def random_model(choose):
    """Images through convolutions, then tokens through linear layers, some shared and some frozen."""
    channels, width = choose([1, 2, 4]), choose([4, 12, 40])
    shape, layers = (channels, choose([6, 9]), choose([7, 8])), []
    for _ in range(choose([1, 2])):
        after = choose([2, 4, 8])
        groups = choose([1, min(2, channels)])
        kind = choose([nn.Conv2d, nn.Conv2d, nn.ConvTranspose2d])
        layers += [kind(channels, after, choose([1, 2, 3]), choose([1, 2]), choose([0, 1]), groups=groups)]
        layers += [choose([nn.Tanh(), nn.ELU(inplace=True), scrambled(nn.GroupNorm(1, after, eps=0.1))])]
        channels = after
    layers += [nn.AdaptiveAvgPool2d(2), nn.Flatten(choose([1, 2])), nn.LazyLinear(width)]
    shared = nn.Linear(width, width)
    for _ in range(choose([1, 3, 5])):
        fresh = nn.Linear(width, width, bias=choose([True, False]))
        layers += [choose([shared, fresh, nn.GELU(), nn.LayerNorm(width, eps=0.1), nn.RMSNorm(width, eps=0.1)])]
    model, batch = nn.Sequential(*layers), randn(B, *shape)
    model(batch)
    for parameter in list(model.parameters())[1:]:
        parameter.requires_grad_(choose([True, True, False]))
    return model, batch


@pytest.mark.parametrize("seed", range(40))
def test_random_model_equals_the_loop(seed):
    torch.manual_seed(seed)
    choose = random.Random(seed).choice
    model, batch = random_model(choose)
    assert_matches_loop(model, uneven_loss, batch, microbatch_size=choose([None, 1, 4]))


@pytest.mark.parametrize("batch_first", [True, False])
@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        (nn.LSTM, {}),
        (nn.LSTM, {"num_layers": 2, "bidirectional": True, "proj_size": 3}),
        (nn.LSTM, {"bias": False}),
        (nn.GRU, {"num_layers": 2, "bidirectional": True}),
        (nn.RNN, {"nonlinearity": "relu"}),
        (nn.RNN, {}),
    ],
)
@pytest.mark.filterwarnings("ignore:LSTM with projections")
def test_recurrent_layer_equals_the_loop(kind, settings, batch_first):
    def forward(self, x):
        output, state = self.a(x if batch_first else x.transpose(0, 1))
        return torch.cat([part.flatten() for part in (output, *state)])

    model = Model(forward, a=kind(4, 5, batch_first=batch_first, **settings))
    assert_matches_loop(model, uneven_loss, randn(B, 7, 4))


def test_recurrent_layer_with_a_learned_state_and_several_sequences():
    model = Model(lambda s, x: s.a(x[0], s.start)[0], a=nn.GRU(4, 5, 2, batch_first=True), start=randn(2, 3, 5))
    assert_matches_loop(model, uneven_loss, randn(B, 3, 7, 4))


@pytest.mark.parametrize("kind", [nn.LSTMCell, nn.GRUCell, nn.RNNCell])
def test_recurrent_cell_equals_the_loop(kind):
    def forward(self, x):
        state = None
        for step in x.unbind(1):
            state = self.a(step, state)
        return state[0]

    assert_matches_loop(Model(forward, a=kind(4, 5)), uneven_loss, randn(B, 3, 4))


def padding_mask(tokens):
    return torch.arange(tokens) >= torch.randint(1, tokens + 1, (B, 1))


@pytest.mark.parametrize("batch_first", [True, False])
@pytest.mark.parametrize("need_weights", [True, False])
@pytest.mark.parametrize("use", ["self", "cross", "separate", "other widths"])
def test_multihead_attention_equals_the_loop(batch_first, need_weights, use):
    def forward(self, x, mask):
        x = x if batch_first else x.transpose(0, 1)
        other = x.cos()
        key, value = {"self": (x, x), "cross": (other, other), "separate": (other, x)}.get(use, [x[..., :3]] * 2)
        return self.a(x, key, value, key_padding_mask=mask, need_weights=need_weights)[0]

    settings = {"kdim": 3, "vdim": 3, "add_bias_kv": True} if use == "other widths" else {}
    model = Model(forward, a=nn.MultiheadAttention(16, 2, batch_first=batch_first, **settings))
    assert_matches_loop(model, uneven_loss, (randn(B, 5, 16), padding_mask(5)))


@pytest.mark.parametrize("training", [True, False])
def test_transformer_equals_the_loop(training):
    def forward(self, x, mask):
        causal = nn.Transformer.generate_square_subsequent_mask(5)
        return self.a(x, x.cos(), tgt_mask=causal, src_key_padding_mask=mask, memory_key_padding_mask=mask)

    model = Model(forward, a=nn.Transformer(16, 2, 2, 1, 32, dropout=0.0, batch_first=True)).train(training)
    assert_matches_loop(model, uneven_loss, (randn(B, 5, 16), padding_mask(5)))


@pytest.mark.parametrize("shape", [(5, 4), (2, 5, 4), (1, 2, 5, 4), (3, 2, 5, 4)])
def test_attention_of_any_rank_equals_the_loop(shape):
    def forward(self, x):
        x = self.a(x[0])
        return F.scaled_dot_product_attention(x, x.cos(), x, attn_mask=self.bias, scale=0.7)

    assert_matches_loop(Model(forward, a=nn.Linear(4, 4), bias=randn(5, 5)), uneven_loss, randn(B, *shape))


@pytest.mark.parametrize(
    "settings",
    [
        {"reduction": "mean"},
        {"reduction": "sum", "weight": torch.tensor([1.0, 5.0, 0.2])},
        {"reduction": "mean", "label_smoothing": 0.2},
        {"reduction": "none", "weight": torch.tensor([1.0, 5.0, 0.2])},
    ],
)
def test_cross_entropy_with_ignored_labels_equals_the_loop(settings):
    labels = ids(4, high=3)
    labels[0], labels[1, :2] = -100, -100

    def loss(model, batch):
        return F.cross_entropy(model(batch[0]).mT, batch[1], **settings).sum()

    engine = assert_matches_loop(nn.Linear(5, 3), loss, batch := (randn(B, 4, 5), labels))
    assert engine(batch).norms[0] == 0


def test_cross_entropy_over_a_vocabulary_equals_the_loop():
    labels = ids(4, high=1500)
    labels[0], labels[1, :2] = -100, -100
    batch = randn(B, 4, 5), labels
    assert_matches_loop(nn.Linear(5, 1500), lambda model, b: F.cross_entropy(model(b[0])[0], b[1][0]), batch)


def test_cross_entropy_with_soft_labels_equals_the_loop():
    batch = randn(B, 5), randn(B, 3).softmax(1)
    assert_matches_loop(nn.Linear(5, 3), lambda model, b: F.cross_entropy(model(b[0]), b[1]), batch)


@pytest.mark.parametrize("name", ["cnn", "transformer"])
def test_bfloat16_autocast_equals_the_loop(name):
    def loss(model, batch):
        with torch.autocast("cpu", torch.bfloat16):
            return per_example_loss(model, batch)

    # A processor without bfloat16 kernels would take minutes over the full transformer.
    model, batch = WORKLOADS[name]() if name == "cnn" else (Decoder(50, 32, 2), (ids(16, high=50), ids(16, high=50)))
    assert_matches_loop(model, loss, rows(batch, slice(3)), tolerance=2e-2)

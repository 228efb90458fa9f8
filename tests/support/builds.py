"""One small encoder in the forms in which it might be shipped, and compilers that get it wrong."""

import copy
from collections import Counter

import torch
import torch.nn.functional as F
from functorch.compile import make_boxed_func
from torch import nn
from torch._dynamo.backends.common import aot_autograd

from tests.support import zoo

WIDTH, ODD_WIDTH = 16, 40
COMPILATIONS = Counter()


class Block(nn.Module):
    def __init__(self, hidden):
        super().__init__()
        self.q, self.k, self.v, self.out = (nn.Linear(WIDTH, WIDTH) for _ in range(4))
        self.norm = nn.LayerNorm(WIDTH)
        self.up, self.act, self.down = nn.Linear(WIDTH, hidden), nn.GELU(), nn.Linear(hidden, WIDTH)

    def forward(self, x):
        q, k, v = (part(x)[:, None] for part in (self.q, self.k, self.v))
        x = self.norm(x + self.out(F.scaled_dot_product_attention(q, k, v)[:, 0]))
        return x + self.down(self.act(self.up(x)))


def encoder(depth=3):
    """Only the GELU of block 1 has the odd width."""
    torch.manual_seed(0)
    blocks = nn.Sequential(*(Block(ODD_WIDTH if number == 1 else 32) for number in range(depth)))
    return zoo.chain(stem=nn.Linear(8, WIDTH), blocks=blocks, head=nn.Linear(WIDTH, 5)), torch.randn(4, 12, 8)


class PortedBlock(nn.Module):
    """Other names, one projection for q, k and v, and no layer for the activation."""

    def __init__(self, block, gelu="none", detaches=False, scale=WIDTH**-0.5):
        super().__init__()
        self.qkv, self.gelu, self.detaches = nn.Linear(WIDTH, 3 * WIDTH), gelu, detaches
        self.scale = scale
        parts = block.q, block.k, block.v
        self.qkv.load_state_dict({n: torch.cat([getattr(p, n) for p in parts]) for n in ("weight", "bias")})
        self.wo, self.ln, self.w1, self.w2 = block.out, block.norm, block.up, block.down

    def forward(self, x):
        q, k, v = self.qkv(x).chunk(3, -1)
        x = self.ln(x + self.wo((q @ k.mT * self.scale).softmax(-1) @ v))
        hidden = self.w1(x.detach() if self.detaches else x)
        return x + self.w2(F.gelu(hidden, approximate=self.gelu))


def port(wrong=(), **mistake):
    """With the `mistake` in the blocks whose numbers are `wrong`."""
    model, x = encoder()
    layers = [PortedBlock(block, **(mistake if n in wrong else {})) for n, block in enumerate(model.blocks)]
    return zoo.chain(first=model.stem, layers=nn.Sequential(*layers), last=model.head), x


class Adapted(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base, self.a, self.b = base, nn.Linear(WIDTH, 2, bias=False), nn.Linear(2, WIDTH, bias=False)

    def forward(self, x):
        return self.base(x) + self.b(self.a(x))


def with_adapters():
    model, x = encoder()
    for block in model.blocks:
        block.q, block.v = Adapted(block.q), Adapted(block.v)
    return model, x


@torch.no_grad()
def merged(scales=None):
    """`scales` has the layers that are merged with another scale than 1."""
    model = with_adapters()[0]
    for name, layer in list(model.named_modules()):
        if isinstance(layer, Adapted):
            layer.base.weight += (scales or {}).get(name, 1) * layer.b.weight @ layer.a.weight
            model.set_submodule(name, layer.base)
    return model


def changed(model, **factors):
    """A copy with these layers' weights scaled. Two underscores stand for a dot."""
    model = copy.deepcopy(model)
    for name, factor in factors.items():
        model.get_submodule(name.replace("__", ".")).weight.data *= factor
    return model


def _approximate_the_odd_gelu(graph, op):
    for node in graph.graph.nodes:
        if str(node.target).removesuffix(">").removesuffix(".default").endswith(op):
            value = node.meta.get("val", node.meta.get("example_value"))
            node.kwargs = {"approximate": "tanh"} if value.shape[-1] == ODD_WIDTH else node.kwargs
    graph.recompile()
    return graph


@torch._dynamo.register_backend
def counting(graph, _):
    COMPILATIONS["counting"] += 1
    return graph


@torch._dynamo.register_backend
def wrong_forward(graph, _):
    COMPILATIONS["wrong_forward"] += 1
    return _approximate_the_odd_gelu(graph, "gelu")


@torch._dynamo.register_backend
def wrong_when_fused(graph, _):
    for node in graph.graph.nodes:
        if node.target is torch.sigmoid and node.args[0].target is torch.tanh:
            node.target = F.hardsigmoid
    graph.recompile()
    return graph


torch._dynamo.register_backend(
    aot_autograd(
        fw_compiler=lambda graph, _: make_boxed_func(graph),
        bw_compiler=lambda graph, _: make_boxed_func(_approximate_the_odd_gelu(graph, "gelu_backward")),
    ),
    "wrong_backward",
)


def arrives_compiled(part=""):
    model, x = encoder()
    wrapper = torch.compile(model.get_submodule(part), backend="wrong_forward")
    if part:
        model.set_submodule(part, wrapper)
    return model if part else wrapper, x

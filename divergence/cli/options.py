"""The options that several commands share. A command takes a whole group as one parameter."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand, TyperGroup

from divergence.cli.output import Reports
from divergence.errors import DivergenceError
from divergence.spec import Job, Source, Tolerance, Training


class _WithoutTypes:
    """In the help, flags and arguments show no Python type."""

    def get_params(self, ctx: Any) -> list[Any]:
        parameters: list[Any] = super().get_params(ctx)  # type: ignore[misc]
        for parameter in parameters:
            if getattr(parameter, "is_flag", False) or parameter.param_type_name == "argument":
                parameter.display_type_rich = lambda ctx: None
        return parameters


class Command(_WithoutTypes, TyperCommand):
    pass


class CommandGroup(_WithoutTypes, TyperGroup):
    pass


def _option(panel: str, *names: str, **settings: Any) -> Any:
    return typer.Option(*names, rich_help_panel=panel, show_default=False, **settings)


_model = functools.partial(_option, "Model and batch")
_other = functools.partial(_option, "A second model")
_running = functools.partial(_option, "What to run")
_training = functools.partial(_option, "Training")
_verdict = functools.partial(_option, "Verdict")
_report = functools.partial(_option, "Output")

Output = Annotated[Path | None, _report("-o", "--output", metavar="FILE", help="The HDF5 file to write.")]
Light = Annotated[
    bool, _report("--light", help="Keep hashes and sketches, not tensors: small enough to mail.")
]
LightResult = Annotated[
    bool,
    _report("--light", help="Judge in full, but keep only the findings' tensors: small enough for a ticket."),
]
FullStep = Annotated[
    int | None,
    _training(
        "--full-step", min=0, metavar="N", help="The step to keep in full and check; by default the first."
    ),
]
Layers = Annotated[
    list[str] | None,
    _running("--layers", metavar="PATTERN", help="Only these layers, and those inside them. Repeatable."),
]
Depth = Annotated[
    int | None,
    _running(
        "--depth", min=0, metavar="N", help="Treat layers nested deeper than this as part of their parents."
    ),
]


@dataclass(frozen=True)
class ModelOptions:
    model: Annotated[
        str,
        typer.Argument(metavar="MODEL", help="A saved file, a Hugging Face folder or id, or file.py:name."),
    ]
    code: Annotated[
        str | None,
        _model(
            "--model",
            metavar="REF",
            help="The code for a MODEL file: file.py, file.py:Class or package.module:name.",
        ),
    ] = None
    arguments: Annotated[
        list[str] | None, _model("--arg", metavar="NAME=VALUE", help="A constructor argument. Repeatable.")
    ] = None
    input: Annotated[
        str | None,
        _model(
            "--input", metavar="FILE|REF", help="The batch: .pt, .npy, .npz, safetensors or file.py:name."
        ),
    ] = None
    shape: Annotated[
        str | None, _model("--shape", metavar="8,3,224,224", help="A seeded batch of this shape.")
    ] = None
    text: Annotated[
        list[str] | None,
        _model("--text", metavar="TEXT", help="A sentence for a Hugging Face model. Repeatable."),
    ] = None
    image: Annotated[
        list[str] | None,
        _model("--image", metavar="FILE", help="A picture for a Hugging Face model. Repeatable."),
    ] = None
    audio: Annotated[
        list[str] | None,
        _model("--audio", metavar="FILE", help="A recording for a Hugging Face model. Repeatable."),
    ] = None
    method: Annotated[
        str | None,
        _model("--method", metavar="NAME", help="Call this in place of forward, as in training_step."),
    ] = None
    trust: Annotated[bool, _model("--trust", help="Allow a file that can run code as it loads.")] = False

    def source(self) -> Source:
        sizes = (
            [] if self.shape is None else self.shape.strip("()[] ").replace("x", ",").rstrip(",").split(",")
        )
        if not all(size.strip().isdecimal() and int(size) for size in sizes):
            raise DivergenceError(
                f"--shape {self.shape} is not a shape. Write positive sizes, as in 8,3,224,224."
            )
        if sum(map(bool, (self.input, sizes, self.text or self.image or self.audio))) > 1:
            raise DivergenceError(
                "The batch can come from only one place. "
                "Keep one of --input, --shape and --text, --image or --audio."
            )
        return Source(
            self.model,
            self.code,
            tuple(self.arguments or ()),
            self.input,
            tuple(map(int, sizes)) or None,
            tuple(self.text or ()),
            tuple(self.image or ()),
            self.trust,
            self.method,
            tuple(self.audio or ()),
        )


@dataclass(frozen=True)
class OtherOptions:
    other: Annotated[
        str | None, typer.Argument(metavar="[OTHER]", help="A second model: a port, an export, a checkpoint.")
    ] = None
    other_code: Annotated[
        str | None, _other("--other-model", metavar="REF", help="As --model, for OTHER.")
    ] = None
    other_arguments: Annotated[
        list[str] | None, _other("--other-arg", metavar="NAME=VALUE", help="As --arg, for OTHER. Repeatable.")
    ] = None
    other_method: Annotated[
        str | None, _other("--other-method", metavar="NAME", help="As --method, for OTHER.")
    ] = None

    def source(self, first: Source) -> Source | None:
        if self.other is None and (self.other_code or self.other_arguments or self.other_method):
            raise DivergenceError("The --other options are for a second model. Name it after the first.")
        arguments = tuple(self.other_arguments or ())
        own = self.other and Source(
            self.other, self.other_code, arguments, trust=first.trust, method=self.other_method
        )
        return own or None


Pairs = Annotated[
    list[str] | None,
    _other("--pair", metavar="A=B", help="Pair the first model's layer A with the second's B. Repeatable."),
]


@dataclass(frozen=True)
class JobOptions:
    train: Annotated[bool, _running("--train", help="Train mode. The default is eval mode.")] = False
    no_backward: Annotated[
        bool, _running("--no-backward", help="Forward only, under no_grad, as inference runs.")
    ] = False
    generate: Annotated[
        int | None,
        _running(
            "--generate", min=1, metavar="N", help="Generate N tokens greedily; name the first that differs."
        ),
    ] = None
    layers: Layers = None
    depth: Depth = None
    steps: Annotated[int | None, _training("--steps", min=1, metavar="N", help="Take N optimizer steps.")] = (
        None
    )
    optimizer: Annotated[
        str | None,
        _training(
            "--optimizer",
            metavar="NAME",
            help="From torch.optim or Keras, with options: sgd (default), adamw+fused=on.",
        ),
    ] = None
    lr: Annotated[
        float | None, _training("--lr", min=0, metavar="RATE", help="The learning rate; 0.01 by default.")
    ] = None
    loss: Annotated[
        str | None,
        _training(
            "--loss",
            metavar="NAME|REF",
            help="auto, mse, l1, cross_entropy, nll, bce, bce_logits, model or file.py:name.",
        ),
    ] = None
    targets: Annotated[
        str | None,
        _training("--targets", metavar="FILE|REF", help="The loss's targets; seeded ones by default."),
    ] = None
    batches: Annotated[
        str | None,
        _training(
            "--batches", metavar="FILE|REF", help="A list of batches or (batch, targets) pairs, used in turn."
        ),
    ] = None
    clip: Annotated[
        float | None, _training("--clip", min=0, metavar="NORM", help="Clip the gradients to this norm.")
    ] = None

    def job(self, steps_from_trace: bool = False) -> Job:
        names = ("optimizer", "lr", "loss", "targets", "batches", "clip")
        given = {name: value for name in names if (value := getattr(self, name)) is not None}
        if given and not self.steps and not steps_from_trace:
            raise DivergenceError(f"--{next(iter(given))} only applies to training. Add --steps N.")
        training = Training(self.steps or 1, **given) if self.steps or given else None
        backward = not (self.no_backward or self.generate)
        return Job(
            self.train, backward, training, tuple(self.layers or ()), self.depth, generate=self.generate
        )


Allow = Annotated[
    list[str] | None,
    _verdict("--allow", metavar="CAUSE", help="Report findings with this cause, but exit 0. Repeatable."),
]


@dataclass(frozen=True)
class VerdictOptions:
    allow: Allow = None
    rtol: Annotated[
        float | None,
        _verdict(
            "--rtol", metavar="X", help="Require |b - a| <= atol + rtol * |a| instead of the rounding limit."
        ),
    ] = None
    atol: Annotated[float | None, _verdict("--atol", metavar="X", help="See --rtol.")] = None
    max_ulp: Annotated[
        int | None, _verdict("--max-ulp", metavar="N", help="Require every element within N ULP.")
    ] = None
    exact: Annotated[bool, _verdict("--exact", help="Require the same bits.")] = False

    def tolerance(self) -> Tolerance | None:
        return Tolerance.of(self.rtol, self.atol, self.max_ulp, self.exact)


@dataclass(frozen=True)
class ReportOptions(Reports):
    json: Annotated[
        str | None, _report("--json", metavar="FILE", help="A JSON report; - is standard output.")
    ] = None
    markdown: Annotated[
        str | None, _report("--markdown", metavar="FILE", help="A report to paste into a ticket.")
    ] = None
    html: Annotated[str | None, _report("--html", metavar="FILE", help="One offline page with charts.")] = (
        None
    )
    all_layers: Annotated[bool, _report("--all", help="List every layer and finding.")] = False


def _import_while_running(context: typer.Context, modules: list[str] | None) -> list[str] | None:
    if modules:
        from divergence.sides import plugins

        context.with_resource(plugins.asked_for(modules))
    return modules


Imports = Annotated[
    list[str] | None,
    typer.Option(
        "--import",
        metavar="MODULE",
        callback=_import_while_running,
        help="Import it first, as for a device's plug-in. Repeatable.",
    ),
]


def grouped(command: Callable[..., Any]) -> Callable[..., Any]:
    """Show typer the fields of each dataclass parameter, and hand the command the dataclass."""
    own = inspect.signature(command).parameters
    groups: dict[str, Any] = {
        name: p.annotation for name, p in own.items() if dataclasses.is_dataclass(p.annotation)
    }
    flat = [
        parameter.replace(kind=inspect.Parameter.KEYWORD_ONLY)
        for name in own
        for parameter in (
            inspect.signature(groups[name]).parameters.values() if name in groups else [own[name]]
        )
    ]

    @functools.wraps(command)
    def call(**values: Any) -> Any:
        built = {
            name: kind(**{f.name: values.pop(f.name) for f in dataclasses.fields(kind)})
            for name, kind in groups.items()
        }
        return command(**values, **built)

    call.__signature__ = inspect.Signature(flat)  # type: ignore[attr-defined]
    call.__annotations__ = {parameter.name: parameter.annotation for parameter in flat}
    return call

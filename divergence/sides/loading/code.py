"""Code references: `file.py:name` and `package.module:name`."""

from __future__ import annotations

import ast
import functools
import hashlib
import importlib
import importlib.util
import inspect
import os
import re
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

from divergence.errors import DivergenceError, summary
from divergence.sides.generators import seeded
from divergence.sides.loading.formats import USE_A_DUMP, listed
from divergence.sides.loading.frameworks import framework_of, framework_of_class, imported_class
from divergence.sides.patching import patched
from divergence.spec import Source

_DOTTED = r"[^\W\d]\w*(?:\.[^\W\d]\w*)*"
_FACTORY = re.compile(r"(build|create|get|make)_(model|net|network)|build")
_NOT_THE_USERS = ("<", str(Path(__file__).parents[2]), os.path.dirname(os.__file__))
_FRAMEWORK = re.compile(r"-packages.(torch|keras|tf_keras|tensorflow|jax|pytensor)\b")
_imported: dict[tuple[Path, int, int], ModuleType] = {}


@dataclass(frozen=True)
class CodeReference:
    where: str
    name: str = ""

    @classmethod
    def parse(cls, text: str) -> CodeReference | None:
        """None for the path of a saved file, even one with a colon in it."""
        where, _, name = text.rpartition(":")
        if text.endswith(".py"):
            return cls(text)
        if os.path.exists(text) or not where:
            return None
        is_module = len(where) > 1 and re.fullmatch(_DOTTED, where)  # one letter is a Windows drive
        if where.endswith(".py") or (is_module and re.fullmatch(_DOTTED, name)):
            return cls(where, name)
        return None

    @classmethod
    def of(cls, text: str) -> CodeReference:
        """For an option that takes nothing but code, where a bare module name will do too."""
        if reference := cls.parse(text):
            return reference
        if re.fullmatch(_DOTTED, text) and not os.path.isfile(text):
            return cls(text)
        raise DivergenceError(f"{text} does not name Python code. Write file.py:name or package.module:name.")

    def __str__(self) -> str:
        return f"{self.where}:{self.name}".rstrip(":")

    @property
    def short(self) -> str:
        return str(CodeReference(os.path.basename(self.where), self.name))

    def module(self) -> ModuleType:
        make_importable(Path.cwd(), first=False)
        if not self.where.endswith(".py"):
            with running(f"Importing {self.where}"):
                return importlib.import_module(self.where)
        path = Path(self.where).expanduser().resolve()
        if not path.is_file():
            raise DivergenceError(
                f"There is no file {self.where}. Check the name; the current folder is {Path.cwd()}."
            )
        key = path, path.stat().st_mtime_ns, path.stat().st_size
        if key not in _imported:
            with running(f"Importing {self.where}"), patched(sys, "argv", [str(path)]):
                _imported[key] = _import_file(path)
        return _imported[key]

    def get(self) -> Any:
        module = self.module()
        try:
            return functools.reduce(getattr, self.name.split("."), module)
        except AttributeError:
            own = [n for n, v in vars(module).items() if n[0] != "_" and _is_own(v, module)]
            lacks = f"has no {self.name!r}" if self.name else "needs a name after it"
            raise DivergenceError(
                f"{self.where} {lacks}. Write {self.where}:NAME; it defines {listed(own, 8) or 'nothing'}. "
                "Names made under `if __name__ == '__main__':` do not count."
            ) from None


def _is_own(value: Any, module: ModuleType) -> bool:
    is_built = framework_of(value) or isinstance(value, imported_class("torch", "Tensor"))
    return bool(is_built) or getattr(value, "__module__", None) == module.__name__


def make_importable(folder: Path, first: bool = True) -> None:
    """For good, because a model may import more as it runs."""
    if str(folder) not in sys.path:
        sys.path.insert(0 if first else len(sys.path), str(folder))
    importlib.invalidate_caches()


def _import_file(path: Path) -> ModuleType:
    root, parts = path.parent, [path.stem]
    while (root / "__init__.py").is_file() and root.name.isidentifier():  # so that relative imports work
        root, parts = root.parent, [root.name, *parts]
    make_importable(root)
    make_importable(path.parent, first=root == path.parent)
    name = ".".join(parts)
    if len(parts) > 1:
        importlib.import_module(name.rpartition(".")[0])
    present = sys.modules.get(name)
    if present and getattr(present, "__file__", None) == str(path) and present not in _imported.values():
        return present
    if present or parts[0] in sys.stdlib_module_names or not path.stem.isidentifier():
        name = ".".join([*parts[:-1], f"_model_{hashlib.sha256(os.fsencode(path)).hexdigest()[:8]}"])
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None and spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
    return module


@contextmanager
def running(what: str) -> Iterator[None]:
    """Run the user's code from the same seeds in every process, and say where it fails."""
    torch = importlib.import_module("torch") if importlib.util.find_spec("torch") else None
    try:
        with seeded(0, torch):
            yield
    except (DivergenceError, MemoryError):
        raise
    except SystemExit as stop:
        raise DivergenceError(
            f"{what} called exit({stop.code!r}). Put its command line under `if __name__ == '__main__':`."
        ) from None
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        own = [
            f
            for f in frames
            if not f.filename.startswith(_NOT_THE_USERS) and not _FRAMEWORK.search(f.filename)
        ]
        place = f" at {os.path.basename(own[-1].filename)}:{own[-1].lineno}" if own else ""
        if isinstance(error, ModuleNotFoundError):
            remedy = f"Check the name, or install it for {sys.executable}."
        elif re.search("CUDA|NVIDIA", str(error)):
            remedy = "Build the model on the CPU; each side moves it to its own device."
        else:
            remedy = "Fix that, then run this again."
        raise DivergenceError(f"{what} failed{place}: {summary(error)}\n{remedy}") from error


def resolve(reference: str) -> Any:
    """The object that a code reference names."""
    return CodeReference.of(reference).get()


def evaluate(reference: CodeReference, arguments: Mapping[str, Any] | None = None) -> Any:
    """What the reference gives: a class or function is called, and anything else is taken as it is."""
    value = reference.get()
    if framework_of(value) or not callable(value):
        if arguments:
            raise DivergenceError(f"{reference} is already built, so it takes no --arg. Name its class.")
        return value
    _check_arguments(reference, value, arguments or {})
    with running(f"Calling {reference}"):
        return value(**(arguments or {}))


@dataclass(frozen=True)
class Built:
    """What a code reference gave."""

    model: Any
    batch: Any
    name: str


def build(reference: CodeReference, arguments: Mapping[str, Any]) -> Built:
    made = evaluate(reference, arguments)
    is_pair = isinstance(made, tuple | list) and len(made) == 2
    model, batch = made if is_pair else (made, None)
    if any(kind.__module__.startswith(("flax.", "mlx.", "equinox.")) for kind in type(model).__mro__):
        raise DivergenceError(
            f"{reference} gives a Flax, Equinox or MLX module, which cannot be run here. {USE_A_DUMP}"
        )
    if not framework_of(model):
        raise DivergenceError(
            f"{reference} gives {type(model).__name__}, not a model. Name an nn.Module or a Keras model, "
            "its class, or a function that returns a model or (model, batch)."
        )
    return Built(model, batch, reference.short)


def build_named(source: Source) -> Built | None:
    """The model, if MODEL is a code reference."""
    if (reference := CodeReference.parse(source.model)) is None:
        return None
    if source.code:
        raise brings_its_own_code(source)
    arguments, choices = parse_arguments(source.arguments), model_choices(reference)
    if len(choices) > 1:
        raise ambiguous(choices)
    return build(choices[0], arguments)


def brings_its_own_code(source: Source) -> DivergenceError:
    return DivergenceError(
        f"--model is the code for a saved file, and {source.model} brings its own. Drop --model."
    )


def ambiguous(choices: list[CodeReference]) -> DivergenceError:
    names = listed([choice.name for choice in choices], 8)
    return DivergenceError(f"{choices[0].where} has several models: {names}. Name one, as in {choices[-1]}.")


def parameters_of(value: Any) -> Mapping[str, inspect.Parameter]:
    try:
        return {} if framework_of(value) else inspect.signature(value).parameters
    except (TypeError, ValueError):
        return {}


def _check_arguments(reference: CodeReference, value: Callable[..., Any], given: Mapping[str, Any]) -> None:
    parameters = parameters_of(value).values()
    named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    names = [p.name for p in named]
    if (unknown := [n for n in given if n not in names]) and not any(
        p.kind is p.VAR_KEYWORD for p in parameters
    ):
        raise DivergenceError(
            f"{reference} takes no argument {unknown[0]!r}. It takes: {', '.join(names) or 'none'}."
        )
    if missing := [p.name for p in named if p.default is p.empty and p.name not in given]:
        options = " ".join(f"--arg {name}=VALUE" for name in missing)
        raise DivergenceError(
            f"{reference} needs arguments. Add {options}, or name a function that takes none."
        )


def parse_arguments(words: tuple[str, ...]) -> dict[str, Any]:
    """`NAME=VALUE` words. A value is a Python literal, true, false or null; anything else is text."""
    arguments = {}
    for word in words:
        name, equals, text = (part.strip() for part in word.partition("="))
        if not equals or not name.isidentifier():
            raise DivergenceError(f"--arg {word} is not NAME=VALUE. Write it as --arg num_classes=10.")
        if text == "...":
            raise DivergenceError(f"--arg {word} has no value: a stored command leaves it out. Fill it in.")
        try:
            arguments[name] = ast.literal_eval(text)
        except (ValueError, SyntaxError, TypeError):
            arguments[name] = {"true": True, "false": False, "null": None}.get(text, text)
    return arguments


def model_choices(reference: CodeReference) -> list[CodeReference]:
    """What a reference with no name may mean: built models, else factories, else outermost classes."""
    if reference.name:
        return [reference]
    module = reference.module()
    own = {name: value for name, value in vars(module).items() if _is_own(value, module)}
    classes = {n: v for n, v in own.items() if isinstance(v, type) and framework_of_class(v)}
    inner = {name for outer, kind in classes.items() for name in _names_used(kind) if name != outer}
    names = (
        [n for n, v in own.items() if _has_weights(v)]
        or [n for n, v in own.items() if inspect.isfunction(v) and _FACTORY.fullmatch(n)]
        or [n for n in classes if n not in inner]
    )
    if not names:
        reference.get()  # says what the file does define
    return [CodeReference(reference.where, name) for name in names]


def _has_weights(value: Any) -> bool:
    if framework_of(value) == "torch":
        return next(value.parameters(), None) is not None
    return framework_of(value) == "keras" and hasattr(value, "fit")


def _names_used(kind: type) -> Iterator[str]:
    yield from (base.__name__ for base in kind.__bases__)
    codes = [member.__code__ for member in vars(kind).values() if inspect.isfunction(member)]
    while codes:
        code = codes.pop()
        yield from code.co_names
        codes += [constant for constant in code.co_consts if inspect.iscode(constant)]

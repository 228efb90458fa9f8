"""Notes the settings of the tokenizers, processors and schedulers that a script uses, and of their calls."""

from __future__ import annotations

import functools
import gc
import inspect
import re
import sys
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

from divergence.errors import summary
from divergence.sides.configuration import Settings, attributes, public_settings
from divergence.sides.patching import patched
from divergence.terms import OF_A_CALL, SEEN_IN_USE, SOUND_LENGTH


class Kind(NamedTuple):
    name: str
    base_class: str
    methods: tuple[str, ...]  # by which a script uses one


# By the module that defines the base class.
KINDS = {
    "transformers.tokenization_utils_base": Kind(
        "tokenizer", "PreTrainedTokenizerBase", ("__call__", "encode", "apply_chat_template", "pad")
    ),
    "transformers.image_processing_base": Kind("image processor", "ImageProcessingMixin", ("preprocess",)),
    "transformers.feature_extraction_utils": Kind(
        "feature extractor", "FeatureExtractionMixin", ("__call__",)
    ),
    "transformers.processing_utils": Kind("processor", "ProcessorMixin", ("__call__",)),
    "diffusers.schedulers.scheduling_utils": Kind("scheduler", "SchedulerMixin", ("set_timesteps", "step")),
}
_NOTED_CALLS, _MOST_VALUES, _MOST_OF_A_KIND = 100, 4, 8
_DATA = re.compile(r"text\w*(?<!_kwargs)|conversation|encoded_inputs|images|videos|audio|raw_speech|timestep")
_SPECIAL_TOKENS = ("pad", "bos", "eos", "cls", "sep", "unk")


class Preprocessors:
    def __init__(self) -> None:
        self.failures: dict[str, str] = {}  # why the settings of one could not be read, by its name
        self._values: dict[str, dict[str, list[str]]] = {}  # each setting's distinct ones, in order
        self._names: dict[int, tuple[weakref.ref[Any], str]] = {}
        self._calls: dict[str, int] = {}
        self._is_in_a_call: set[int] = set()

    def settings(self) -> dict[str, Settings]:
        return {
            name: {key: ", then ".join(values) for key, values in own.items()}
            for name, own in self._values.items()
        }

    @contextmanager
    def installed(self, module: str) -> Iterator[None]:
        """Call it once that module is imported. Most subclasses are defined later."""
        kind = KINDS[module]
        base = getattr(sys.modules[module], kind.base_class)
        made = base.__init_subclass__.__func__ if "__init_subclass__" in vars(base) else None

        def watch(cls: type) -> None:
            for name in kind.methods:
                if inspect.isfunction(method := vars(cls).get(name)):
                    stack.enter_context(patched(cls, name, self._noting(kind, method)))

        def init_subclass(cls: Any, **options: Any) -> None:
            if made:
                made(cls, **options)
            else:
                super(base, cls).__init_subclass__(**options)
            watch(cls)

        with ExitStack() as stack:
            stack.enter_context(patched(base, "__init_subclass__", classmethod(init_subclass)))
            for cls in _with_subclasses(base):
                watch(cls)
            yield

    def note_unseen(self) -> None:
        """Where none of a kind was seen in use, those that exist stand in. A worker may have called them."""
        bases = {
            kind: getattr(sys.modules[module], kind.base_class)
            for module, kind in KINDS.items()
            if module in sys.modules and kind.name not in self._values
        }
        objects = gc.get_objects() if bases else []
        classes = set(map(type, objects))
        for kind, base in bases.items():
            for cls in sorted(classes & _with_subclasses(base), key=lambda cls: cls.__name__):
                for each in (each for each in objects if type(each) is cls):
                    self._note(kind, each, dict)

    def _noting(self, kind: Kind, method: Callable[..., Any]) -> Callable[..., Any]:
        is_compiling = getattr(sys.modules.get("torch.compiler"), "is_compiling", lambda: False)

        @functools.wraps(method)
        def run(holder: Any, /, *args: Any, **kwargs: Any) -> Any:
            if is_compiling() or id(holder) in self._is_in_a_call:
                return method(holder, *args, **kwargs)
            self._note(kind, holder, lambda: _arguments(method, args, kwargs))
            self._is_in_a_call.add(id(holder))
            try:
                return method(holder, *args, **kwargs)
            finally:
                self._is_in_a_call.discard(id(holder))

        return run

    def _note(self, kind: Kind, holder: Any, arguments: Callable[[], Settings]) -> None:
        name = self._name(kind, holder)
        self._calls[name] = calls = self._calls.get(name, 0) + 1
        if calls > _NOTED_CALLS:
            return
        try:
            found = {"class": type(holder).__name__, **public_settings(_settings_of(holder, calls == 1))}
            found |= arguments()
        except Exception as error:  # the script must go on
            self.failures[name] = summary(error)
            return
        for key, value in found.items():
            values = self._values.setdefault(name, {}).setdefault(key, [])
            if value not in values and len(values) < _MOST_VALUES:
                values.append(value)

    def _name(self, kind: Kind, holder: Any) -> str:
        known = self._names.get(id(holder))
        if known is None or known[0]() is not holder:
            names = [kind.name, *(f"{kind.name} {number}" for number in range(2, _MOST_OF_A_KIND + 1))]
            name = next((name for name in names if name not in self._calls), names[-1])
            known = self._names[id(holder)] = weakref.ref(holder), name
        return known[1]


def _with_subclasses(base: type) -> set[type]:
    return {base}.union(*map(_with_subclasses, base.__subclasses__()))


def _settings_of(holder: Any, with_vocabulary: bool) -> Mapping[str, Any]:
    own = attributes(holder)
    if "_internal_dict" in own:  # a scheduler's other attributes are its state
        return own["_internal_dict"]
    if not hasattr(type(holder), "get_vocab"):
        return own
    found = {**own.get("init_kwargs", {}), **own, "init_kwargs": None}
    found |= {f"{name}_token_id": getattr(holder, f"{name}_token_id") for name in _SPECIAL_TOKENS}
    if backend := own.get("_tokenizer"):
        found |= {step: str(getattr(backend, step, None)) for step in ("normalizer", "pre_tokenizer")}
    return {**found, "vocabulary": holder.get_vocab()} if with_vocabulary else found


def _arguments(method: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Settings:
    given = {**dict(zip(list(inspect.signature(method).parameters)[1:], args)), **kwargs}
    options = public_settings({name: value for name, value in given.items() if not _DATA.fullmatch(name)})
    found = {SEEN_IN_USE: "True"} | {OF_A_CALL + name: value for name, value in options.items()}
    if (sound := given.get("raw_speech")) is not None and len(sound):
        is_a_batch = getattr(sound[0], "shape", isinstance(sound[0], list))
        found[SOUND_LENGTH] = str(len(sound[0] if is_a_batch else sound))
    return found

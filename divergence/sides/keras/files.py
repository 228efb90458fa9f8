"""Reads the files that Keras 3 and Keras 2 save, each with the Keras that computes what it computed."""

from __future__ import annotations

import importlib
import inspect
import json
import re
import shutil
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from divergence import cleanup
from divergence.errors import DivergenceError, summary
from divergence.sides.keras import backend_choice, keras2, keras2_safety
from divergence.sides.loading import code
from divergence.sides.loading.formats import FileFormat, identify, needs_extra, needs_trust, reading
from divergence.sides.loading.frameworks import framework_of
from divergence.sides.private_values import folder_in_words
from divergence.spec import SideSpec, Source

_LACKS = re.compile(r"(?:Could not locate \w+|Unknown \w+( \w+)?:) '(?P<name>[^']+)'")
# Keras 3 cannot read these, or computes another function under the same name.
_ONLY_IN_KERAS_2 = re.compile(
    r'"(hard_sigmoid|time_major|TFOpLambda|SlicingOpLambda|Lambda|\w*(?:LSTM|GRU|RNN)\w*)"'
)


def holds_only_weights(source: Source) -> bool:
    path = Path(source.model).expanduser()
    return (
        path.is_file()
        and not code.CodeReference.parse(source.model)
        and identify(path) is FileFormat.KERAS_WEIGHTS
    )


def read(source: Source, side: SideSpec, notes: list[str]) -> code.Built:
    """Of a file that holds only weights, it gives the model that they are for."""
    path, arguments = Path(source.model).expanduser(), code.parse_arguments(source.arguments)
    kind = FileFormat.SAVED_MODEL if path.is_dir() else identify(path)
    reference = code.CodeReference.of(source.code) if source.code else None
    if kind is FileFormat.KERAS_WEIGHTS:
        return _for_weights(path, reference, arguments)
    if arguments:
        raise DivergenceError(f"{path} holds a whole model, so there is no constructor to call. Drop --arg.")
    if kind is FileFormat.SAVED_MODEL:
        model = _saved_model(path, reference, source.trust, side)
        return code.Built(model, None, f"{folder_in_words(path.resolve().name)} (Keras 2 SavedModel)")
    version, config = _description(path, kind)
    if version.startswith(("1.", "2.")) and _takes_keras_2(path, config, side):
        model = _with_keras_2(path, kind, config, reference, source.trust)
        notes.append(f"Keras {version[:12]} saved it, so Keras 2 (tf_keras) runs it, on TensorFlow.")
    else:
        model = _with_keras_3(path, kind, reference, source.trust, side)
    return code.Built(model, None, f"{path.name} (Keras)")


def _description(path: Path, kind: FileFormat) -> tuple[str, Any]:
    """The version of Keras that saved a file, and the model's configuration."""
    with reading(path, kind.value):
        if kind is FileFormat.KERAS:
            with zipfile.ZipFile(path) as archive:
                version = json.loads(archive.read("metadata.json")).get("keras_version", "3")
                return str(version), json.loads(archive.read("config.json"))
        import h5py

        with h5py.File(path, "r", locking=False) as file:
            version = file.attrs.get("keras_version", "2.0")
            return version.decode() if isinstance(version, bytes) else str(version), json.loads(
                file.attrs["model_config"]
            )


def _takes_keras_2(path: Path, config: Any, side: SideSpec) -> bool:
    """Keras 3 is used for another back end, or if Keras 2 is missing, and only where it computes the same."""
    asked = side.get("backend")
    if asked in (None, "tensorflow") and backend_choice.is_installed("tf_keras"):
        return True
    if not (found := _ONLY_IN_KERAS_2.search(json.dumps(config))) and "module" not in config:
        return False
    why = (
        f"Keras 3 does not compute its {found[1]} as Keras 2 did"
        if found
        else "Keras 3 cannot read that format"
    )
    if asked in (None, "tensorflow"):
        raise needs_extra(
            f"{path} was saved by Keras 2, and {why}. So it", "keras2", ImportError("no tf_keras")
        )
    raise DivergenceError(
        f"{path} was saved by Keras 2, which runs only on TensorFlow, and {why}. Drop backend={asked}."
    )


def _imported(package: str, path: Path, extra: str) -> Any:
    try:
        return importlib.import_module(package)
    except ImportError as error:
        raise needs_extra(str(path), extra, error) from None


def _custom_objects(reference: code.CodeReference | None, trust: bool) -> dict[str, Any]:
    """From the user's own code, which may define layers and functions."""
    return {
        name: value
        for name, value in (vars(reference.module()) if reference else {}).items()
        if (isinstance(value, type) and hasattr(value, "from_config"))
        or (trust and inspect.isfunction(value))
    }


@contextmanager
def _loading(path: Path, kind: FileFormat, package: str) -> Iterator[None]:
    with reading(path, kind.value), keras2.of_package(package).backend.applied(SideSpec()):
        try:
            yield
        except (TypeError, ValueError) as error:
            if re.search("safe_mode|enable_unsafe_deserialization", str(error)):
                raise needs_trust(path, "holds a Lambda layer or another pickled object") from None
            if lacking := _LACKS.search(str(error)):
                raise keras2_safety.lacks(path, lacking["name"]) from None
            if package == "keras" and "TextVectorization" in str(error):
                raise DivergenceError(
                    f"{path} takes strings, which only TensorFlow has. Use backend=tensorflow."
                ) from None
            raise


def _with_keras_3(
    path: Path, kind: FileFormat, reference: code.CodeReference | None, trust: bool, side: SideSpec
) -> Any:
    keras = _imported("keras", path, side.get("backend") or "keras")
    from keras.src.legacy.saving.legacy_h5_format import load_model_from_hdf5

    own = _custom_objects(reference, trust)
    with _loading(path, kind, keras.__name__):  # not by keras.saving.load_model, which goes by the suffix
        if kind is FileFormat.KERAS_H5:
            return load_model_from_hdf5(str(path), own, False, safe_mode=not trust)
        with path.open("rb") as file:
            return keras.src.saving.saving_lib.load_model(file, own, False, not trust)


def _with_keras_2(
    path: Path, kind: FileFormat, config: Any, reference: code.CodeReference | None, trust: bool
) -> Any:
    keras = _imported("tf_keras", path, "keras2")
    own = _custom_objects(reference, trust)
    if not trust:
        keras2_safety.check(path, config, keras, own)
    with _loading(path, kind, keras.__name__), cleanup.temporary_folder() as folder:
        # A copy, because it goes by the suffix and opens an archive for writing.
        named = shutil.copyfile(path, Path(folder, "model.keras" if kind is FileFormat.KERAS else "model.h5"))
        return keras.models.load_model(str(named), own, compile=False, safe_mode=not trust)


def _saved_model(path: Path, reference: code.CodeReference | None, trust: bool, side: SideSpec) -> Any:
    if not (path / "keras_metadata.pb").is_file():
        raise DivergenceError(
            f"{path} is an exported SavedModel: one graph, with no layers to compare. "
            "Save the model itself with model.save('model.keras'), and name that."
        )
    if side.get("backend") not in (None, "tensorflow"):
        raise DivergenceError(f"{path} is a SavedModel, which runs only on TensorFlow. Drop backend=.")
    if not trust:
        raise needs_trust(path, "is a SavedModel, whose graphs can hold any op")
    keras = _imported("tf_keras", path, "keras2")
    own = _custom_objects(reference, trust)
    with _loading(path, FileFormat.SAVED_MODEL, keras.__name__):
        model = keras.models.load_model(str(path), own, compile=False)
    for layer in keras2.of_model(model).family(model):
        if any(kind.__name__.startswith("Revived") for kind in type(layer).__mro__):
            raise DivergenceError(
                f"{path} holds {type(layer).__name__} only as a traced graph, which is tied to one "
                "dtype and its own variables. Name the file that defines the class, as in --model layers.py."
            )
    return model


def _for_weights(path: Path, reference: code.CodeReference | None, arguments: dict[str, Any]) -> code.Built:
    if reference is None:
        raise DivergenceError(
            f"{path} holds only weights. Name the code that builds the model:\n"
            f"  divergence compare {path} --model model.py:build"
        )
    if len(choices := code.model_choices(reference)) > 1:
        raise code.ambiguous(choices)
    built = code.build(choices[0], arguments)
    if framework_of(built.model) != "keras":
        raise DivergenceError(f"{path} is for Keras, and {choices[0]} is not. Name the matching code.")
    return code.Built(built.model, built.batch, f"{path.name} in {built.name}")


def load_weights(model: Any, path: Path, reference: str) -> None:
    try:
        model.load_weights(str(path))
    except (ValueError, OSError) as error:
        raise DivergenceError(
            f"{path} does not fit {reference}: {summary(error)}\n"
            "Name a function that builds the trained model, and keep the file's .weights.h5 or .h5 ending."
        ) from None

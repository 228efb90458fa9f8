"""Puts a Keras model and its batch together."""

from __future__ import annotations

from pathlib import Path

from divergence.errors import DivergenceError
from divergence.sides import generators
from divergence.sides.keras import batches, files, values
from divergence.sides.keras.program import KerasProgram, reason
from divergence.sides.keras.structure import KerasStructure
from divergence.sides.loading.code import Built
from divergence.sides.loading.data import read_data
from divergence.sides.taped.program import Batch
from divergence.spec import SideSpec, Source


def load(source: Source | None, built: Built | None, need_batch: bool, side: SideSpec) -> KerasProgram:
    """`built` is what the source's code gave or, with no source, the caller's own model."""
    notes: list[str] = []
    with generators.seeded(0):
        if built is None:
            assert source is not None
            built = files.read(source, side, notes)
        structure = KerasStructure(built.model)
        batch, origin = _batch(structure, source, built, need_batch, notes)
        if (
            any(slot.path.endswith(values.TEXT) for slot in batch or {})
            and structure.backend.NAME != "tensorflow"
        ):
            raise DivergenceError(
                f"The batch is text, and {structure.backend.NAME} has no strings. Use backend=tensorflow, "
                "or compare the part of the model that follows TextVectorization."
            )
        if not all(layer.built for layer in structure.layers.values()) and (batch or not built.model.built):
            structure = _built(structure, batch, is_ours=source is not None)
        if source and built.model is structure.model and files.holds_only_weights(source):
            files.load_weights(structure.model, Path(source.model).expanduser(), str(source.code))
    program = KerasProgram(structure, built.name, structure.read_weights(), batch)
    program.notes, program.batch_description = notes, batches.describe(batch, origin) if batch else ""
    return program


def _batch(
    structure: KerasStructure, source: Source | None, built: Built, need_batch: bool, notes: list[str]
) -> tuple[Batch | None, str]:
    fitter = batches.KerasBatchFitter(structure, notes)
    if source and source.image:
        raise DivergenceError(
            "--image needs a Hugging Face model's processor. Save the array, and use --input."
        )
    if source and source.input:
        value, name = read_data(source.input, source.trust)
        return batches.KerasBatchFitter(structure, notes, name).fit(value), f"from {name}"
    if source and source.text:
        return fitter.fit(list(source.text)), "from --text"
    if source and source.shape:
        return fitter.fit(batches.seeded_inputs(structure, source.shape), False), "seeded from --shape"
    if built.batch is not None:
        return fitter.fit(built.batch), "from the model's code" if source else "passed by the caller"
    if need_batch:
        return fitter.fit(batches.seeded_inputs(structure, None), False), "inferred and seeded"
    return None, ""


def _built(structure: KerasStructure, batch: Batch | None, is_ours: bool) -> KerasStructure:
    """Layers make their weights on their first call, which must come before any side copies them."""
    if not is_ours and not structure.model.built:
        raise DivergenceError(
            "The Keras model is not built, so it has no weights yet. Call it on the batch first."
        )
    if batch is None:
        raise DivergenceError(
            "The Keras model is not built, and a batch must size it. Add --shape or --input."
        )
    if not is_ours:
        return structure
    backend = structure.backend
    try:
        with backend.applied(SideSpec()), backend.without_gradients():
            given = {s.path: values.make(backend, s.path, a) for s, a in batch.items() if s.role == "batch"}
            structure.model(batches.packed(structure, given))
    except Exception as error:
        raise DivergenceError(
            f"Building the model on its batch failed: {reason(error)}\n"
            "Pass the right one with --input or --shape."
        ) from error
    return KerasStructure(structure.model)

"""A peft adapter's folder, which holds only the changes to the model that it names."""

from __future__ import annotations

import json
import os
import re
import warnings
from pathlib import Path
from typing import Any

from divergence.errors import DivergenceError
from divergence.sides.loading.formats import identify
from divergence.sides.torch.loaders.huggingface import NO_SUCH_MODEL, Read, opened, whole_model

_CLASS_OF_TASK = {
    "FEATURE_EXTRACTION": "AutoModel", "SEQ_CLS": "AutoModelForSequenceClassification",
    "TOKEN_CLS": "AutoModelForTokenClassification", "QUESTION_ANS": "AutoModelForQuestionAnswering",
    "CAUSAL_LM": "AutoModelForCausalLM", "SEQ_2_SEQ_LM": "AutoModelForSeq2SeqLM",
}  # fmt: skip
_REMEDY = "Check that it is for that model, or load it in a function and name that: file.py:name."


def configuration_file(name: str) -> Path | None:
    """None if it is no adapter. A whole model may have one beside it."""
    if Path(name, "config.json").is_file() and any(Path(name).glob("model*.safetensors")):
        return None
    with opened(name, "Loading the Hugging Face model", NO_SUCH_MODEL) as transformers:
        found = transformers.utils.find_adapter_config_file(name)
    return Path(found) if found else None


def read(name: str, configuration: Path, trust: bool, arguments: dict[str, Any]) -> Read:
    """If it does not say which class it was made for, that is the first whose layers fit all its weights."""
    for file in Path(name).glob("adapter_model.*"):
        identify(file)
    with opened(name, "Loading the adapter", _REMEDY):
        saved = json.loads(configuration.read_text("utf-8-sig"))
    base = _base(name, saved.get("base_model_name_or_path") or "")
    kind = _CLASS_OF_TASK.get(saved.get("task_type")) or (saved.get("auto_mapping") or {}).get(
        "base_model_class"
    )
    failures = []
    for each in [kind] if kind else [None, *_CLASS_OF_TASK.values()]:
        try:
            return _on_its_base(name, base, each, trust, arguments)
        except DivergenceError as error:
            failures.append(error)
    raise failures[0]


def _base(name: str, base: str) -> str:
    beside = Path(name).resolve().parent / base
    if base and not os.path.isdir(base) and beside.is_dir():
        return str(beside)
    if not (os.path.isdir(base) or re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", base)):
        raise DivergenceError(
            f"{name} is an adapter for {base or 'a model with no name'}, which is not here. "
            "Correct base_model_name_or_path in its adapter_config.json."
        )
    return base


def _rows(weights: dict[str, Any], layer: str) -> int | None:
    """Those of a whole layer that the adapter holds."""
    return next((len(w) for key, w in weights.items() if re.search(rf"\.({layer})\.weight$", key)), None)


def _on_its_base(name: str, base: str, kind: str | None, trust: bool, arguments: dict[str, Any]) -> Read:
    with opened(name, "Loading the adapter", _REMEDY):
        import peft

        weights = peft.utils.load_peft_weights(name, "cpu")
        if labels := _rows(weights, r"score|classifier|classifier\.out_proj"):
            arguments = {"num_labels": labels, **arguments}
        model: Any
        model, notes, missing = whole_model(base, trust, arguments, kind)
        table = next((n for n, layer in model.named_modules() if layer is model.get_input_embeddings()), "")
        if tokens := table and _rows(weights, rf"{re.escape(table)}(\.base_layer)?"):
            model.resize_token_embeddings(tokens)
        keys = {id(tensor): key for key, tensor in model.state_dict(keep_vars=True).items()}
        is_prompt = peft.PeftConfig.from_pretrained(name).is_prompt_learning
        with warnings.catch_warnings():
            warnings.filterwarnings("error", "(?is).*(missing|unexpected) adapter keys")
            adapted = peft.PeftModel.from_pretrained(model, name, is_trainable=not is_prompt)
    if any(Path(name).glob("tokenizer*")):
        model.name_or_path = name
    # Any other adapter is inside the model's own layers, which so keep their names.
    model = adapted.requires_grad_() if is_prompt else adapted.get_base_model()
    held = model.state_dict(keep_vars=True).items()
    return Read(model, notes, [key for key, tensor in held if keys.get(id(tensor)) in missing])

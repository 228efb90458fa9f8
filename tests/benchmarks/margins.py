"""The largest share of its limit that a healthy case takes up, for each rule. Above 1, it would be an alarm.

A rule's first, cheap limit is left out, since passing that only starts a closer look.
"""

import tempfile
import warnings
from collections import Counter, defaultdict
from pathlib import Path

import torch

import divergence
from divergence.diagnosis.checks import losses, optimizer, results
from divergence.diagnosis.checks.drift import Drift
from divergence.diagnosis.checks.growth import GrowthCheck
from divergence.diagnosis.checks.replay import ReplayCheck
from divergence.diagnosis.checks.summaries import calls
from divergence.diagnosis.checks.tokens import TokenCheck
from divergence.diagnosis.checks.two_models.tensor_pairs import TensorPairCheck
from divergence.numerics import thresholds
from tests.support import builds, language, trainings, zoo
from tests.support.ways import compared

OTHER_KERNELS = "onednn=off+sdpa=math"
SIDES = {"float32": ("cpu", f"cpu+{OTHER_KERNELS}"), "bfloat16": ("cpu", "cpu+autocast=bfloat16")}
shares = defaultdict(list)  # of the dtype at hand, by rule


def watch(owner, name, rule, shares_of):
    """`shares_of` is given the function's result, and then its arguments."""
    real = getattr(owner, name)

    def watched(*args, **kwargs):
        result = real(*args, **kwargs)
        shares[rule] += shares_of(result, *args, **kwargs)
        return result

    setattr(owner, name, watched)


def of_the_control(_, step, kind, series, slot, *rest):
    limit = step._control_limit(slot)
    return [step._difference(slot).gap / limit] if limit and step._is_covered(kind, series) else []


def of_growth(allowed, check, pair, made, phase, slot, difference, *rest):
    first = check._own_rounding(pair.result_precision(made[0].key, slot), slot)
    return [allowed.load(difference)] if allowed and allowed != first else []


def of_drift(_, drift, kind, series, difference, limit):
    return [] if drift.is_lost(kind, series) else [difference.gap / limit]


def of_updates(_, pair):
    checks = (entry.check for both in pair.matched("update") for entry in both)
    return [check.limit.load(check.error) for check in checks if check]


def watch_the_rules():
    watch(ReplayCheck, "_load", "A call against its noise floor", lambda load, *_: [load])
    watch(results._Step, "_settle", "A result against its control", of_the_control)
    watch(GrowthCheck, "_allowed", "An inherited error", of_growth)
    watch(Drift, "doubt", "A result from step to step", of_drift)
    for module in (losses, calls):
        watch(module, "other_loss", "A script's loss", lambda _, a, b, limit: [abs(a - b) / limit])
    watch(optimizer, "updates", "An update against float64", of_updates)
    watch(TokenCheck, "_swing", "A flipped token", lambda swing, *_: [swing / thresholds.TOKEN_SWING])
    watch(
        TensorPairCheck,
        "judge",
        "A quantised layer",
        lambda pairs, *_: [each.error.gap / each.limit.rel for each in pairs if each.is_quantised],
    )


def healthy_results(dtype, folder):
    for build in zoo.MODELS.values():
        for way in ("compare", "diff"):
            yield compared(way, folder, build(), build(), SIDES[dtype], allow=["tie"])
    for build in (zoo.cnn, zoo.bilstm, zoo.transformer):
        yield compared("compare", folder, build(), sides=SIDES[dtype], steps=20, train=True)
    for build in (language.llama, language.gpt2, language.t5):
        yield divergence.compare(*build(), devices=SIDES[dtype], generate=48, allow=["tie"])
    for training in trainings.healthy_trainings(300):
        if training.bfloat16 == (dtype == "bfloat16"):
            training.run(folder / "a.h5", other_kernels=False)
            training.run(folder / "b.h5", other_kernels=True)
            yield divergence.diff(folder / "a.h5", folder / "b.h5")
    if dtype == "float32":
        model, x = builds.encoder()
        quantised = torch.ao.quantization.quantize_dynamic(model, {torch.nn.Linear})
        yield divergence.compare(model, x, other=quantised, allow=["precision"])


def main():
    warnings.simplefilter("ignore")
    watch_the_rules()
    table, statuses = defaultdict(dict), Counter()
    for dtype in SIDES:
        with tempfile.TemporaryDirectory() as folder:
            statuses.update(result.exit_status for result in healthy_results(dtype, Path(folder)))
        for rule, values in shares.items():
            table[rule][dtype] = f"{max(values):.2f} of {len(values):,}" if values else ""
            values.clear()
    print(f"| Rule | {' | '.join(SIDES)} |\n|---|---|---|")
    for rule, row in table.items():
        print(f"| {rule} | {' | '.join(row.get(dtype, '') for dtype in SIDES)} |")
    print(f"\n{statuses[0]} of {statuses.total()} comparisons exit with 0.")


if __name__ == "__main__":
    main()

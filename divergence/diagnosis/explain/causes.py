"""From the evidence about one layer to the causes of its findings."""

from __future__ import annotations

from dataclasses import replace

from divergence.diagnosis.index import Index
from divergence.diagnosis.pair import Pair
from divergence.numerics import thresholds
from divergence.numerics.formats import FORMATS, coarsest, format_of
from divergence.numerics.limits import Limit
from divergence.terms import CallKey, Slot
from divergence.trace import traits
from divergence.trace.result import Finding
from divergence.trace.schema import Call, Diagnosis, Experiment, Inner, Op, SideInfo, is_fused

OWN_FLOAT64 = "each side agrees with its own float64, so the code differs"
UNEXPLAINED = "its results differ on the same inputs by more than rounding explains"

_SHORT_NAMES = {"tf32": "TF32's 10 mantissa bits", "bfloat16": "bfloat16's 7 mantissa bits"}


def varying(base: Finding, call: Call, op: Op | None) -> Finding:
    """A layer whose own code changes from run to run."""
    beyond_rounding = base.difference is not None and base.difference.rel > 1e-3
    if op is None and beyond_rounding and traits.takes_outside_numbers(call):
        detail = "it takes numbers from outside its framework that change on every run, despite the seeds"
        return replace(base, reason="random", detail=detail, confirmed=False)
    what = f"{op.name} gives" if op else "its own code gives"
    detail = f"{what} different results from run to run on the same inputs"
    return replace(base, reason="nondeterministic", op=op, detail=detail, confirmed=True)


def from_check(pair: Pair, side: int, call: Call, slot: Slot, diagnosis: Diagnosis | None) -> Finding:
    """The start of a finding, for a result that failed its side's own float64 check."""
    index = pair.sides[side]
    check, phase = index.entries[slot].check, index.entries[slot].phase
    assert check is not None
    finding = pair.finding(call, phase, "kernel", slot, side=side, against_float64=True, limit=check.limit)
    finding.difference, finding.pattern = check.error, diagnosis.pattern if diagnosis else None
    finding.order = index.order(index.calls[call.key], phase, None, slot)
    return finding


def explain(
    base: Finding, pair: Pair, index: Index, diagnoses: dict[int, Diagnosis], sides: list[SideInfo]
) -> list[Finding]:
    """One finding per faulty op. `diagnoses` has what each suspected side found out about the layer."""
    key = CallKey(base.layer, base.call)
    found: list[Finding] = []
    for side, diagnosis in diagnoses.items():
        blamed = replace(base, side=side, experiments=[replace(e, side=side) for e in diagnosis.experiments])
        if base.side == 1 - side:  # float64 shares this side's fault, so the distances from it mislead
            blamed.errors = None, None
        # The CPU's float64 kernel is independent evidence only beside a side that does not run on the CPU.
        witness = len(sides) == 2 and not sides[1 - side].spec.startswith("cpu")
        own = _from_diagnosis(
            blamed, pair.sides[side].calls[key], diagnosis, sides[side], base.side == side, witness
        )
        found += [f for f in own if f.reason == "tf32" or not diagnosis.inner]
        found += [_from_inner(blamed, inner, side, witness, n) for n, inner in enumerate(diagnosis.inner)]
    if not found:
        found = [_without_an_op(base, pair, key, diagnoses, sides)]
    for finding in found:
        if finding.op and finding.op.error is not None and finding.layer == base.layer:
            finding.order = index.order(index.calls[key], base.phase, finding.op.after) + 1e-3 * found.index(
                finding
            )
            finding.source = finding.op.source or finding.source
    return found


def _from_diagnosis(
    base: Finding, call: Call, diagnosis: Diagnosis, info: SideInfo, is_wrong: bool, witness: bool
) -> list[Finding]:
    if diagnosis.spread:
        return [varying(base, call, next((op for op in diagnosis.ops if op.varies), None))]
    found, ops = [], {op.name: op for op in reversed(diagnosis.ops)}
    if diagnosis.tf32:
        fixed = diagnosis.experiments[0].fixed
        how = "emulated TF32" if info.settings.get("tf32") == "emulate" else "TF32"
        op = next(iter(diagnosis.ops), diagnosis.suspect) if fixed else None
        detail = f"{how} keeps 10 of float32's 23 mantissa bits, and the error goes when it is off"
        tried = base.experiments if fixed else []
        found.append(replace(base, reason="tf32", op=op, detail=detail, confirmed=True, experiments=tried))
        if fixed:
            return found
        found[0].slots = []  # repairing them would repair the fault beneath as well
        base = replace(base, experiments=base.experiments[1:])
    for op in sorted(ops.values(), key=diagnosis.ops.index):
        # Beneath TF32 or beside another faulty op, the layer's figures are not this op's.
        alone = len(ops) == 1 and not diagnosis.tf32
        own = (
            base
            if alone or op.merged
            else replace(base, difference=op.error, limit=op.limit, against_float64=True, pattern=None)
        )
        found.append(from_op(own, op, diagnosis.tf32, witness))
        if op.overflow:
            break
    if not ops and (diagnosis.tf32 or (is_wrong and diagnosis.suspect and is_fused(diagnosis.suspect.name))):
        cure = next((e.switch for e in base.experiments if e.fixed), None)
        what = (
            f"the fused {diagnosis.suspect.name}"
            if diagnosis.suspect and not diagnosis.tf32
            else "with TF32 off, it still"
        )
        detail = f"{what} disagrees with the same layer spelled out in float64"
        found.append(
            replace(base, reason="kernel", op=diagnosis.suspect, detail=detail, confirmed=cure is not None)
        )
    return found


def _from_inner(base: Finding, inner: Inner, side: int, witness: bool, number: int = 0) -> Finding:
    found = replace(
        base, layer=inner.layer, call=inner.call, type=inner.type, source=inner.source, tensor=inner.tensor,
        difference=inner.error, limit=inner.limit, pattern=inner.pattern, against_float64=True,
        errors=(None, None), order=base.order + 1e-3 * number, phase=inner.phase or base.phase,
        experiments=[replace(e, side=side) for e in inner.experiments],
    )  # fmt: skip
    if inner.ops:
        return from_op(found, inner.ops[0], False, witness)
    if inner.stage is None:
        return replace(found, detail="it is far from float64 uncompiled too, so the compiler is not at fault")
    detail = f"this layer is right uncompiled, and wrong once compiled; the stage at fault is {inner.stage}"
    cure = Experiment("compile=off", side, fixed=True)
    return replace(
        found, stage=inner.stage, graph=inner.graph, detail=detail, confirmed=True, experiments=[cure]
    )


def from_op(base: Finding, op: Op, beneath_tf32: bool = False, witness: bool = False) -> Finding:
    base = replace(base, op=op, confirmed=True)
    if op.overflow:
        return replace(
            base,
            reason="overflow",
            detail=f"{op.name} meets a value outside its dtype's range, where float64 stays finite",
        )
    if op.overlap:  # a switch that seems to cure it has only changed the order of the writes
        detail = (
            f"{op.name} reads an operand that overlaps its target in memory, and is right on a copy of it"
        )
        return replace(base, reason="overlap", detail=detail, experiments=[], errors=(None, None))
    if op.merged:
        detail = f"{op.name} gets whole numbers in {op.merged}, which cannot tell them all apart"
        return replace(base, reason="narrow_format", format=op.merged, detail=detail)
    if op.accumulator:
        detail = f"{op.name} sums in {op.accumulator}: it is right when its sums are short"
        return replace(base, reason="precision", detail=detail)
    if op.inexact and any(
        tried.fixed and tried.switch in traits.ALGORITHM_SWITCHES for tried in base.experiments
    ):
        detail = f"{op.name} runs an inexact algorithm, such as Winograd's: its error is magnified rounding"
        return replace(base, reason="inexact_algorithm", detail=detail)
    if op.shortened:
        name = _SHORT_NAMES.get(op.shortened, op.shortened)
        return replace(
            base,
            reason="tf32" if op.shortened == "tf32" else "narrow_format",
            format=op.shortened,
            detail=f"rounding {op.name} to {name} reproduces the error",
        )
    how = "with TF32 off, " if beneath_tf32 else ""
    detail = f"{how}{op.name} disagrees with float64 on the very same inputs"
    if op.independent or witness:
        return replace(base, reason="kernel", detail=detail)
    return replace(
        base,
        reason="kernel",
        confirmed=False,
        detail=f"{detail}, but the CPU's float64 kernel could be the wrong one",
    )


def _without_an_op(
    base: Finding, pair: Pair, key: CallKey, diagnoses: dict[int, Diagnosis], sides: list[SideInfo]
) -> Finding:
    calls = [side.calls[key] for side in pair.sides]
    tried = [replace(e, side=side) for side, diagnosis in diagnoses.items() for e in diagnosis.experiments]
    suspects = [d.suspect for side, d in diagnoses.items() if d.suspect and base.side in (None, side)]
    suspect = next((op for op in suspects if is_fused(op.name)), suspects[0] if suspects else None)
    base = replace(base, experiments=tried, op=suspect)
    if found := _first_nonfinite(base, calls, pair.precision(key)) or _unconfirmed_tf32(
        base, calls, diagnoses, sides
    ):
        return found
    if base.side is not None and traits.has_its_own_kernel(calls[base.side]):
        return _of_its_own_kernel(base, diagnoses.get(base.side))
    if traits.skips_padding(calls[0]) != traits.skips_padding(calls[1]):
        side = int(traits.skips_padding(calls[1]))
        detail = f"side {side} takes the fast path, which alone gives zeros at padded positions"
        return replace(base, reason="code", side=None, op=None, detail=detail, confirmed=True)
    if base.side is not None and (own := diagnoses.get(base.side)) and own.opaque and own.reproduced:
        return _of_a_whole_layer(base, calls[base.side])
    other_engine = any(e.fixed and e.switch == "tf32=off" for e in tried)
    sound = (
        bool(diagnoses)
        and not other_engine
        and all(
            diagnoses[side].reproduced if side in diagnoses else calls[side].checked
            for side in (0, 1)
            if calls[side].ops
        )
    )
    if sound and not (suspect and (is_fused(suspect.name) or suspect.error is None)) and not calls[0].builtin:
        only = [sorted(set(mine.ops) - set(other.ops)) for mine, other in (calls, calls[::-1])]
        words = [f"only side {side} runs {', '.join(ops[:3])}" for side, ops in enumerate(only) if ops]
        detail = "; ".join(["no op differs from float64, so its own code takes another path", *words])
        return replace(base, reason="code", side=None, op=None, detail=detail, confirmed=bool(words))
    # A switch that makes one side run the other's kernels cures any difference, whichever side is right.
    return replace(base, reason="kernel", detail=UNEXPLAINED, confirmed=False)


def _of_its_own_kernel(base: Finding, diagnosis: Diagnosis | None) -> Finding:
    if diagnosis and (name := diagnosis.shortened):
        detail = f"it runs a kernel of its own, whose error is that of products with {_SHORT_NAMES[name]}"
        return replace(base, reason="own_kernel_precision", op=None, detail=detail, confirmed=True)
    detail = "it runs a kernel of its own, which disagrees with the layer's code for a CPU in float64"
    return replace(base, reason="kernel", op=None, detail=detail, confirmed=False)


def _first_nonfinite(base: Finding, calls: list[Call], dtype: str | None) -> Finding | None:
    if not (base.difference and base.difference.nonfinite):
        return None
    if (f := format_of(dtype)) and f.max < FORMATS["bfloat16"].max:
        narrow = [side for side, call in enumerate(calls) if f.name in (call.dtype, call.inner)]
        side = narrow[0] if len(narrow) == 1 else base.side
        return replace(
            base, reason="overflow", side=side, detail=f"inf or NaN first appears here, in {f.name}"
        )
    casting = [side for side, call in enumerate(calls) if coarsest([call.dtype, call.inner]) != call.dtype]
    if len(casting) != 1:
        return None
    handed, inner = calls[casting[0]].dtype, calls[casting[0]].inner
    detail = f"inf or NaN first appears here, where its own code casts {handed} to {inner}"
    return replace(base, reason="overflow", side=casting[0], detail=detail)


def _unconfirmed_tf32(
    base: Finding, calls: list[Call], diagnoses: dict[int, Diagnosis], sides: list[SideInfo]
) -> Finding | None:
    """For a wrong side that could not be asked."""
    if base.side is None or base.side in diagnoses or sides[base.side].settings.get("tf32") != "on":
        return None
    is_of_its_size = base.difference is not None and base.difference.rel <= Limit.nominal("tf32").rel
    if not (is_of_its_size and traits.uses_tf32(calls[base.side], sides[base.side])):
        return None
    return replace(base, reason="tf32", detail="TF32 was on, and the error is of its size")


def _of_a_whole_layer(base: Finding, call: Call) -> Finding:
    """One side is far from float64, again and again, in a layer whose ops cannot be reached."""
    if any(e.fixed and e.switch == "dtype=float32" for e in base.experiments):
        dtype = coarsest([call.dtype, call.inner])
        detail = f"it loses more than {dtype} results need to, as when sums are kept in {dtype} too"
        return replace(base, reason="precision", detail=detail, confirmed=False)
    # Code of the user's own may take another path in float64.
    has_witness = None not in base.errors and call.builtin
    detail = "it disagrees with its own float64 on the very same inputs"
    return replace(base, reason="kernel", detail=detail, confirmed=has_witness)


def with_backward(forward: list[Finding], backward: list[Finding]) -> list[Finding]:
    """A layer that is wrong going forward feeds its own backward. Only a faulty op there is news."""
    if not any(finding.cause != "tolerance" for finding in forward):
        return forward + backward
    proven = [f for f in backward if f.reason == "tf32" or (f.op and f.op.limit and f.op.error)]
    return forward + [
        f for f in proven if not (f.difference and f.difference.nonfinite and f.cause == "overflow")
    ]


def if_lopsided(base: Finding, errors: list[float]) -> list[Finding]:
    """A finding if one side is far further from float64 than the other, though both compute in one dtype."""
    side = errors.index(max(errors))
    if errors[side] <= thresholds.FURTHER_FROM_FLOAT64 * errors[1 - side]:
        return []
    times = f"{errors[side] / errors[1 - side]:.2g} times as far" if errors[1 - side] else "further"
    detail = f"side {side} is {times} from float64 as the other, so its way to compute this loses digits"
    return [
        replace(base, reason="precision", side=side, errors=(errors[0], errors[1]), detail=detail, limit=None)
    ]

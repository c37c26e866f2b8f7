"""Text summary of an audit report."""

from typing import Any

# An effect counts as absent only if its entire interval is within these limits. Otherwise the result is inconclusive.
_NEGLIGIBLE_BIAS = 0.05  # Relative to the mean absolute return.
_NEGLIGIBLE_RANK_CORRELATION = 0.25
_MAX_CONCLUSIVE_WIDTH = 0.5  # Of an interval within [0, 1].
_MAX_BOOTSTRAP_WEIGHT = 0.05


def describe_report(report: dict[str, Any]) -> list[str]:
    lines = [_describe_bias(report), _recommend_truncation(report), _describe_distribution(report["distribution"])]
    if report["ranking"] is not None:
        lines += [_describe_ranking(report["ranking"]), _describe_sweeps(report["sweeps"])]
    lines.append(_describe_ensemble(report["ensemble"]))
    if (weight := report["share_from_critic"]) > _MAX_BOOTSTRAP_WEIGHT:
        lines.append(
            f"Episodes were truncated, so the measured returns bootstrap from the critic with weight {weight:.0%}. "
            "The bias is corrected for this; the other statistics overstate the critic's accuracy."
        )
    if report["left_out"]:
        lines.append(
            "This env's state cannot be restored (that requires a Gymnasium simulator, given by id or factory), so "
            f"only complete episodes were measured. Omitted: {'; '.join(report['left_out'])}."
        )
    return lines


def _describe_bias(report: dict[str, Any]) -> str:
    low, high = report["bias_interval"]
    if low > 0 or high < 0:
        verdict = f"The critic {'overestimates' if low > 0 else 'underestimates'}"
    else:
        verdict = "The critic has no significant bias" if _is_bias_negligible(report) else "The bias is inconclusive"
    return (
        f"{verdict}: the mean atom minus the measured soft return is {_format_signed(report['bias'])} "
        f"(95% interval {_format_signed(low)} to {_format_signed(high)}), with a mean absolute return of "
        f"{_format_number(report['mean_absolute_return'])}. "
        f"After truncation the bias is {_format_signed(report['truncated_bias'])}."
    )


def _is_bias_negligible(report: dict[str, Any]) -> bool:
    return max(map(abs, report["bias_interval"])) <= _NEGLIGIBLE_BIAS * report["mean_absolute_return"]


def _recommend_truncation(report: dict[str, Any]) -> str:
    (low, high), drop = report["bias_interval"], f"{report['drop_per_critic']:.3g}"
    if low <= 0 <= high:
        if _is_bias_negligible(report):
            return f"Keep d at {drop}."
        return "The interval is too wide to recommend a value of d. Repeat the audit with a higher effort."
    if (lag := report["lag"]) and lag["cause"]:
        return f"The critic is still catching up: {_describe_lag(lag)}. Keep d at {drop}, train longer and audit again."
    if (target := report["target_bias"]) and 0 < report["bias"] / target <= 2 * report["mean_absolute_return"]:
        return (
            f"This bias is deliberate: the run tunes d, now {drop}, toward {target:+.0%} of the mean absolute return. "
            "For unbiased estimates, train with target_bias=0."
        )
    change = "drop more atoms" if low > 0 else "drop fewer atoms"
    if high < 0 and not report["drop_per_critic"]:
        advice = "No atoms are dropped, so truncation is not the cause."
    elif _is_bias_negligible(report):
        return f"The bias is small, so d can stay at {drop}; to reduce it, {change}."
    else:
        advice = f"{change.capitalize()}: {'raise' if low > 0 else 'lower'} d from {drop}."
    if lag is None or (high < 0 and lag["return_gain"] is None):
        return (
            f"{advice} There is too little training history to exclude a critic that is still catching up, so first "
            "audit again after more training."
        )
    if low > 0:
        evidence = f"after {lag['updates']:,} updates, lag cannot explain this overestimation"
    else:
        evidence = (
            f"after {lag['updates']:,} updates, the policy improves too slowly to explain this, and truncation "
            f"compounds to about {_format_signed(lag['truncation_effect'])} over the horizon"
        )
    return f"The critic is biased: {evidence}. {advice}"


def _describe_lag(lag: dict[str, Any]) -> str:
    if lag["cause"] == "improvement":
        return f"the training return rose by {lag['return_gain']:.0%} over the last {lag['window']:,.0f} updates"
    return (
        f"its values start at 0 and converge with a time constant of {lag['time_constant']:,.0f} updates, so "
        f"{lag['initial_weight']:.0%} of the initial error remains after {lag['updates']:,}"
    )


def _describe_distribution(distribution: dict[str, Any]) -> str:
    fraction = _format_estimate(distribution["share_in_central_80"], ".0%")
    if _is_inconclusive(distribution["share_in_central_80"]):
        return f"Calibration is inconclusive: the atoms' central 80% covers {fraction} of the returns."
    coverage = f"The atoms' central 80% covers {fraction} of the returns."
    if distribution["measured_std"] is None:
        return coverage
    predicted, measured = (_format_number(distribution[name]["value"]) for name in ("predicted_std", "measured_std"))
    return f"{coverage} The standard deviation is {predicted} for the atoms and {measured} for the returns."


def _describe_ranking(ranking: dict[str, Any]) -> str:
    if ranking["correlation"] is None:
        return "The return does not depend on the first action, so action ranking was not measured."
    low, high = ranking["correlation"]["interval"]
    details = f"the rank correlation is {_format_estimate(ranking['correlation'], '+.2f')}"
    if low > 0 or high < 0:
        return f"The critic ranks actions {'better' if low > 0 else 'WORSE'} than chance: {details}."
    if ranking["repeatability"] is None or ranking["repeatability"]["interval"][0] <= 0:
        return f"Action ranking is inconclusive, because one action changes the return too little: {details}."
    if max(-low, high) > _NEGLIGIBLE_RANK_CORRELATION:
        return f"Action ranking is inconclusive: {details}. Repeat the audit with a higher effort."
    return f"The critic ranks actions no better than chance, although their returns differ: {details}."


def _describe_sweeps(sweeps: dict[str, Any]) -> str:
    wrong, right, total = sweeps["wrong_slopes"], sweeps["right_slopes"], sweeps["segments"]
    if not wrong and not right:
        return f"The action sweeps are inconclusive: the return changes significantly on none of {total} segments."
    if not wrong:
        return (
            f"No wrong slope was found: {right} of {total} segments of the action sweeps have the correct sign, "
            f"and {total - right} are inconclusive."
        )
    return (
        f"Wrong slope: on {wrong} of {total} segments, in action dimension "
        f"{', '.join(map(str, sweeps['wrong_dimensions']))}, the estimate rises while the measured return falls. "
        "The actor follows that gradient, and truncation does not correct it."
    )


def _describe_ensemble(ensemble: dict[str, Any]) -> str:
    crossing, count = f"{ensemble['crossing']['value']:.0%} of adjacent atoms cross.", ensemble["critics"]
    if ensemble["identical"]:
        return f"The {count} critics are identical, so the effective ensemble size is 1. {crossing}"
    if count == 1:
        return crossing
    correlation = ensemble["error_correlation"]
    size = "inconclusive" if _is_inconclusive(correlation) else f"{ensemble['effective_critics']['value']:.1f}"
    return (
        f"The errors of the {count} critics have a correlation of {_format_estimate(correlation, '.2f')}, so the "
        f"effective ensemble size is {size}. {crossing}"
    )


def _is_inconclusive(estimate: dict[str, Any]) -> bool:
    low, high = estimate["interval"]
    return high - low > _MAX_CONCLUSIVE_WIDTH


def _format_estimate(estimate: dict[str, Any], format_spec: str) -> str:
    value, low, high = (format(number, format_spec) for number in (estimate["value"], *estimate["interval"]))
    return f"{value} (95% interval {low} to {high})"


def _format_number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def _format_signed(value: float) -> str:
    return "+" * (value > 0) + _format_number(value)

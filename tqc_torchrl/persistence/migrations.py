"""Converts checkpoints of formats 1 and 2, which stored one entry per trainer hook, to the current format."""

from typing import Any

from tqc_torchrl.persistence.replay_migration import migrate_replay


def migrate_checkpoint(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """Return `checkpoint` in the current format. Modules migrate their own renamed keys in `load_state_dict`."""
    if checkpoint["format_version"] >= 3:
        return checkpoint
    user_hooks = dict(checkpoint["hooks"])
    learning, storing, reporting = (user_hooks.pop(name) for name in ("learning", "storing", "reporting"))
    weights, collector = learning["weights"], checkpoint["collector"]
    # Running returns were keyed by trajectory id. Only the direct collector continued its episodes.
    running_returns = [storing["running_returns"].get(i, 0.0) for i in (collector["episode_ids"] if collector else ())]
    return {
        "format_version": checkpoint["format_version"],
        "frames": checkpoint["frames"],
        "logged_frames": checkpoint["frames"],
        "discarded_count": 0,
        "loss": checkpoint["loss"],
        "learner": user_hooks.pop("optimization_stepper"),
        "drop_tuner": user_hooks.pop("tuning", None),
        "hooks": user_hooks,
        "policy_state": {
            "published": weights,
            "validated": weights,
            "evaluation": learning.get("average", weights),
            "alpha": learning["alpha"],
            "round": [],
        },
        "metrics": {
            "rows": reporting["rows"],
            "seconds": reporting["seconds"],
            "episodes": {
                "running_returns": running_returns,
                "unreported_count": len(storing["finished_returns"]),
                "unreported_sum": sum(storing["finished_returns"]),
            },
            "metric_sums": learning["sums"],
            "update_count": learning["summed_updates"],
        },
        "rollout_source": _migrate_rollout_source(collector, learning["noise"]),
        "random": checkpoint["random"],
        "replay": migrate_replay(checkpoint),
    }


def _migrate_rollout_source(collector: dict[str, Any] | None, noise: Any) -> dict[str, Any]:
    episodes = collector and collector["episodes"]
    if episodes:
        episodes = [{"observation_bytes" if k == "seen" else k: v for k, v in episode.items()} for episode in episodes]
    return {"noise": noise, "episodes": episodes, "episode_ids": collector and collector["episode_ids"]}

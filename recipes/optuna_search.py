"""Hyperparameter search with Optuna (pip install optuna). A callback prunes trials whose evaluations lag."""

from collections.abc import Mapping
from pathlib import Path

import optuna
import tyro

from tqc_torchrl import TQCConfig, make_trainer
from tqc_torchrl.training.trainer import TQCTrainer


class PruningCallback:
    def __init__(self, trial: optuna.Trial) -> None:
        self.trial, self.is_pruned = trial, False

    def on_evaluation(self, trainer: TQCTrainer, metrics: Mapping[str, float]) -> None:
        self.trial.report(metrics["eval_return"], int(metrics["frames"]))
        if not trainer.is_finished and self.trial.should_prune():
            self.is_pruned = True
            trainer.request_stop()


def search_hyperparameters(
    env: str = "Pendulum-v1", frames: int = 10_000, trials: int = 12, out: Path = Path("runs/optuna")
) -> optuna.Study:
    """Search the learning rate, the truncation and the discount. Each trial is an ordinary run in `out`."""

    def run_trial(trial: optuna.Trial) -> float:
        config = TQCConfig(
            env=env,
            frames=frames,
            random_frames=frames // 10,
            eval_every=frames // 5,
            learning_rate=trial.suggest_float("learning_rate", 1e-4, 1e-2, log=True),
            drop_per_critic=trial.suggest_int("drop_per_critic", 0, 6),
            gamma=trial.suggest_categorical("gamma", [0.95, 0.98, 0.99]),
            out=str(out / f"trial-{trial.number}"),
            quiet=True,
        )
        pruning = PruningCallback(trial)
        trainer = make_trainer(config, callbacks=[pruning])
        metrics = trainer.train()
        if pruning.is_pruned:
            raise optuna.TrialPruned
        if not trainer.is_finished:  # The trainer has handled a Ctrl-C.
            raise KeyboardInterrupt
        return metrics["eval_return"]

    pruner, sampler = optuna.pruners.MedianPruner(n_startup_trials=3), optuna.samplers.TPESampler(seed=0)
    study = optuna.create_study(direction="maximize", pruner=pruner, sampler=sampler)
    study.optimize(run_trial, n_trials=trials)
    print(f"Best return {study.best_value:,.1f}, with {study.best_params}")
    return study


if __name__ == "__main__":
    tyro.cli(search_hyperparameters)

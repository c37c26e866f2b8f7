"""Truncated Quantile Critics as TorchRL components.

Exports are imported on first use, so that the command line can respond without importing torch.
"""

from importlib import import_module

# Under `python -m`, the working directory is still on sys.path here, so `typing` is not imported.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from tqc_torchrl import functional as functional
    from tqc_torchrl.analysis.audit.run import audit as audit
    from tqc_torchrl.analysis.audit.run import audit_run as audit_run
    from tqc_torchrl.analysis.checks.collection import check_collection as check_collection
    from tqc_torchrl.analysis.checks.environment import check_env as check_env
    from tqc_torchrl.analysis.plots import plot_runs as plot_runs
    from tqc_torchrl.analysis.quantiles import load_critics as load_critics
    from tqc_torchrl.analysis.report import report_runs as report_runs
    from tqc_torchrl.config.schema import TQCConfig as TQCConfig
    from tqc_torchrl.envs.factory import make_env as make_env
    from tqc_torchrl.learner.drop_tuner import DropTuner as DropTuner
    from tqc_torchrl.learner.projection import project_after_steps as project_after_steps
    from tqc_torchrl.learner.stepper import TQCStepper as TQCStepper
    from tqc_torchrl.modules.actor import make_actor as make_actor
    from tqc_torchrl.modules.critic import QuantileCritic as QuantileCritic
    from tqc_torchrl.modules.encoder import ObservationEncoder as ObservationEncoder
    from tqc_torchrl.modules.reward_scale import RewardScale as RewardScale
    from tqc_torchrl.objectives.loss import TQCLoss as TQCLoss
    from tqc_torchrl.objectives.polyak import PolyakUpdate as PolyakUpdate
    from tqc_torchrl.persistence.policy_file import load_policy as load_policy
    from tqc_torchrl.training.builders import make_trainer as make_trainer
    from tqc_torchrl.training.builders import resume_trainer as resume_trainer
    from tqc_torchrl.training.sb3.importer import import_sb3 as import_sb3
    from tqc_torchrl.training.sweep import resume_sweep as resume_sweep
    from tqc_torchrl.training.sweep import train_sweep as train_sweep

_EXPORT_MODULES = {
    "DropTuner": "learner.drop_tuner",
    "ObservationEncoder": "modules.encoder",
    "PolyakUpdate": "objectives.polyak",
    "QuantileCritic": "modules.critic",
    "RewardScale": "modules.reward_scale",
    "TQCConfig": "config.schema",
    "TQCLoss": "objectives.loss",
    "TQCStepper": "learner.stepper",
    "audit": "analysis.audit.run",
    "audit_run": "analysis.audit.run",
    "check_collection": "analysis.checks.collection",
    "check_env": "analysis.checks.environment",
    "import_sb3": "training.sb3.importer",
    "load_critics": "analysis.quantiles",
    "load_policy": "persistence.policy_file",
    "make_actor": "modules.actor",
    "make_env": "envs.factory",
    "make_trainer": "training.builders",
    "plot_runs": "analysis.plots",
    "project_after_steps": "learner.projection",
    "report_runs": "analysis.report",
    "resume_sweep": "training.sweep",
    "resume_trainer": "training.builders",
    "train_sweep": "training.sweep",
}
__all__ = [*_EXPORT_MODULES, "functional"]


def __getattr__(name: str) -> object:
    if name == "functional":
        return import_module(f"{__name__}.functional")
    if name in _EXPORT_MODULES:
        return getattr(import_module(f"{__name__}.{_EXPORT_MODULES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})

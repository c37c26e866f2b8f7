"""The `tqc` command. Exit codes: 0 success, 1 a run or a check failed, 2 input refused, 130 stopped early."""

import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from importlib.metadata import version

from tqc_torchrl.cli import commands, flags, help_text
from tqc_torchrl.error_messages import describe_expected_error
from tqc_torchrl.errors import InputError
from tqc_torchrl.processes import configure_process

COMMANDS: dict[str, Callable[..., bool | None]] = {
    "train": commands.train,
    "resume": commands.resume,
    "eval": commands.evaluate,
    "export": commands.export,
    "plot": commands.plot,
    "report": commands.report,
    "audit": commands.audit,
    "check-env": commands.check_env,
    "import-sb3": commands.import_sb3,
}
_EXIT_FAILED, _EXIT_REFUSED, _EXIT_STOPPED = 1, 2, 130


def main(arguments: Sequence[str] | None = None) -> None:
    with configure_process():
        try:
            is_finished = _run_command(sys.argv[1:] if arguments is None else arguments)
            is_stopped = is_finished is False
            if is_finished is None:  # A training command has handled a closed pipe already.
                sys.stdout.flush()
        except KeyboardInterrupt:
            is_stopped = True
        except Exception as error:
            if (message := describe_expected_error(error)) is None:
                raise
            with suppress(OSError):
                print(f"tqc: {message}", file=sys.stderr)
            sys.exit(_EXIT_REFUSED if isinstance(error, InputError) else _EXIT_FAILED)
    if is_stopped:
        sys.exit(_EXIT_STOPPED)


def _run_command(arguments: Sequence[str]) -> bool | None:
    name, *command_arguments = arguments or ["--help"]
    if name in ("-h", "--help"):
        print(help_text.format_program_help(COMMANDS))
    elif name == "--version":
        print(f"tqc {version('tqc_torchrl')}")
    elif name not in COMMANDS:
        raise InputError(f"Unknown command {name!r}. The commands are {', '.join(COMMANDS)}.")
    else:
        result: bool | None = flags.call_with_flags(COMMANDS[name], f"tqc {name}", command_arguments)
        return result
    return None

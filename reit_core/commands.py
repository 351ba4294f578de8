"""The released home of three commands, which are in `reit_study.command`."""

from reit_study.command.evaluate import evaluate_command
from reit_study.command.fetch import fetch_command
from reit_study.command.train import train_command

__all__ = ["evaluate_command", "fetch_command", "train_command"]

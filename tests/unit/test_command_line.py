"""The parts of the `sageserve` command that need no model server."""

import re

import click
import pytest

from sageserve.cli import terminal
from sageserve.cli.main import main

# Without one of these, the command does less, or takes its data from another option.
WITHOUT_A_DEFAULT = {"capture", "against", "inputs", "code", "plot", "profile"}


@pytest.mark.parametrize("name", main.commands)
def test_help_gives_each_option_a_sentence_and_its_default(name):
    command = main.commands[name]
    for option in command.params:
        if isinstance(option, click.Option):
            _, text = option.get_help_record(click.Context(command))
            assert re.match(r"\w.{10,}\.($|  \[)", text), text
            is_plain = option.required or option.is_flag or option.multiple
            if not (is_plain or option.name in WITHOUT_A_DEFAULT):
                assert re.search(r"\[default: (?!.*or None\b)", text), text


@pytest.mark.parametrize("option", ["--max-p99-ms", "--budget"])
def test_tune_refuses_a_number_that_nothing_can_meet(tmp_path, option):
    (sample := tmp_path / "sample.json").touch()
    arguments = [str(tmp_path), "-i", str(sample), "--max-p99-ms", "5", option, "nan"]
    with pytest.raises(click.BadParameter, match="must be a finite number"):
        main.commands["tune"].main(arguments, standalone_mode=False)


def test_a_pipe_gets_a_line_for_each_step_even_if_it_is_repeated(capsys):
    with terminal.steps(10) as announce:
        for step in ("a", "b", "b"):
            announce(step)
    assert capsys.readouterr().err == "a\nb\nb\n"

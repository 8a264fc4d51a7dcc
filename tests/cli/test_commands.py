import os
import shutil
import subprocess

import pytest

from steptop.system.paths import data_dir
from steptop_tui.cli import COMMANDS
from support.commands import parse, steptop_calls
from support.exact_runs import TRAINING_MS, ExactRun, steptop
from support.jobs import STEPTOP


@pytest.fixture
def recording():
    data_dir().mkdir()
    return ExactRun("pretrain").epoch([TRAINING_MS] * 2000).save(data_dir() / "a.steptop")


@pytest.mark.parametrize("name", COMMANDS)
def test_help_has_examples_that_the_command_accepts(name):
    result = steptop(name, "--help")
    assert result.exit_code == 0
    lines = result.stdout.partition("Example")[2].partition("Options:")[0].splitlines()[1:]
    examples = [line.strip().partition("  ")[0] for line in lines]  # a remark may follow
    assert name in [parse(call) for line in examples for call in steptop_calls(line)]
    assert f"  {name} " in steptop("--help").stdout


@pytest.mark.parametrize(
    ("word", "hint"), [("reprot", "'report'"), ("train.py", "steptop run train.py")]
)
def test_a_mistaken_command_gets_a_hint(word, hint):
    result = steptop(word)
    assert result.exit_code == 2
    assert hint in result.stderr


@pytest.mark.parametrize(
    ("typed", "offered"),
    [("comp", "compare completion"), ("demo st", "starved"), ("report pre", "pretrain")],
)
def test_completion_in_bash(recording, typed, offered):
    script = f"""
        eval "$(steptop completion bash)"
        COMP_WORDS=(steptop {typed}) COMP_CWORD={len(typed.split())}
        _steptop_completion steptop; echo "${{COMPREPLY[@]}}"
    """
    environment = {**os.environ, "PATH": f"{os.path.dirname(STEPTOP)}:{os.environ['PATH']}"}
    done = subprocess.run(["bash", "-c", script], env=environment, capture_output=True, text=True)
    assert done.stdout.strip() == offered


@pytest.mark.skipif(not shutil.which("zsh"), reason="needs zsh")
def test_completion_in_a_zsh_that_has_not_started_its_own(tmp_path):
    script = f'eval "$({STEPTOP} completion zsh)"; echo $_comps[steptop]'
    environment = {**os.environ, "ZDOTDIR": str(tmp_path)}
    done = subprocess.run(["zsh", "-fc", script], env=environment, capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("_steptop_completion\n", "")


def test_piped_output_is_plain_text_even_where_colour_is_forced(recording):
    environment = {**os.environ, "FORCE_COLOR": "1", "TERM": "xterm-256color"}
    for words in ("list", "demo", "report pretrain", "replay pretrain", "attach pretrain"):
        done = subprocess.run([STEPTOP, *words.split()], env=environment, capture_output=True)
        said = done.stdout + done.stderr
        assert said and b"\x1b" not in said and b"Traceback" not in said, words


def test_a_reader_that_leaves_early_ends_the_command_quietly(recording):
    command = [STEPTOP, "export", recording, "--format", "perfetto", "-o", "-"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.readline()
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 141)

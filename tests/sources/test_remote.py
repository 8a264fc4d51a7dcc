"""Through a real ssh and sshd, with a banner, and with steptop missing from the login PATH."""

import json
import os
import subprocess
import sys
from contextlib import closing

import pexpect
import pytest

from steptop.protocol.codec import pack_state
from steptop.protocol.commands import Command, SendStacks
from steptop.replay.replica import steps_of
from steptop.system import paths
from steptop_tui.sources import open_source
from steptop_tui.sources.base import SourceError
from steptop_tui.sources.remote import connection, follower
from steptop_tui.sources.remote.route import Route, without_prompts
from support import sshd
from support.jobs import STEPTOP, write_script
from support.simulated import LiveJob, Simulation, record
from support.waiting import until


@pytest.fixture
def box(tmp_path, monkeypatch):
    if sshd.MISSING:
        pytest.skip(sshd.MISSING)
    with closing(sshd.Box(tmp_path / "box", "STEPTOP_RUNTIME_DIR", "STEPTOP_DATA_DIR")) as box:
        monkeypatch.setenv("PATH", f"{box.bin}:{os.environ['PATH']}")
        yield box


@pytest.fixture
def job(tmp_path):
    with LiveJob(tmp_path / "live.steptop") as job:
        job.advance(20)
        yield job


def steptop(*args):
    return subprocess.run([STEPTOP, *map(str, args)], capture_output=True, text=True)


def caught_up(source, job):
    return until(source.latest, lambda now: now.hosts == (job.state,))


def install(path, script):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(script)
    path.chmod(0o755)
    return path


def test_a_cut_link_comes_back_with_every_step(box, job):
    with closing(open_source([], ssh=["box"])) as source:
        before = steps_of(caught_up(source, job).hosts[0])
        box.cut()
        cut = until(source.latest, lambda now: "Reconnecting" in "".join(now.notices))
        assert cut.link == "disconnected"
        assert source.at(cut.at_us).hosts == (job.state,), "pausing needs no link"
        missed = job.advance(5)
        last = job.advance(5)
        job.flush()
        box.up = True
        until(lambda: job.advance(1) and source.latest(), lambda now: now.link == "live")
        caught_up(source, job)
        until(lambda: source.at(missed.now_us), lambda then: then.hosts == (missed,))
        for step in range(before + 1, steps_of(last) + 1):
            until(
                lambda step=step: steps_of(source.at_step(step).hosts[0]) == step,
                lambda there: there,
            )
        command = Command(SendStacks(), rank=0)
        assert source.send(command)
        until(lambda: job.commands, [command].__eq__)


def test_a_link_that_goes_silent_is_replaced_and_shows_how_the_job_ended(box, job, monkeypatch):
    monkeypatch.setattr(connection, "DEAD_AFTER_S", 3.5)
    with closing(open_source([], ssh=["box"])) as source:
        box.frozen = True
        assert until(source.latest, lambda now: now.link == "disconnected").age_s > 2
        until(source.latest, lambda now: "Reconnecting" in "".join(now.notices))
        job.finish()
        with LiveJob(job.run.recording.with_name("next.steptop")):  # not to be mistaken for it
            box.frozen = False
            assert caught_up(source, job).link == "ended"


def test_a_link_that_falls_behind_gets_the_present_and_not_all_that_it_missed(box, job):
    with closing(open_source([], ssh=["box"])) as source:
        seen = {caught_up(source, job).hosts[0].seq}
        box.frozen, box.carried_bytes = True, 0
        job.advance(1500)
        job.flush()
        box.frozen = False
        until(lambda: seen.add(source.latest().hosts[0].seq), lambda _: job.state.seq in seen)
        assert len(seen) <= 3, "the first, the last, and one that was under way"
        assert box.carried_bytes < job.run.recording.stat().st_size / 3


def test_a_state_that_takes_long_to_send_is_not_taken_for_silence(box, job, monkeypatch):
    monkeypatch.setattr(connection, "DEAD_AFTER_S", 3.5)
    monkeypatch.setattr(follower, "_MOST_PATIENCE", 1)
    with closing(open_source([], ssh=["box"])) as source:
        caught_up(source, job)
        box.frozen = True
        job.advance(300)
        job.flush()
        box.bytes_per_s, box.frozen = len(pack_state(job.state)) / 5, False
        notices = set()
        until(source.latest, lambda now: notices.update(now.notices) or now.hosts == (job.state,))
        assert "Reconnecting" not in "".join(notices)
        box.bytes_per_s = None


HOLDS_BACK_LARGE_REPLIES = """
import os, select, subprocess, sys, time
shell = subprocess.Popen(sys.argv[1:], stdout=subprocess.PIPE, bufsize=0)
while burst := shell.stdout.read(2**16):
    while select.select([shell.stdout], [], [], 0.2)[0] and (more := shell.stdout.read(2**16)):
        burst += more
    time.sleep(2.5 * (len(burst) > 1000 and os.path.exists(f'{__file__}.slow')))
    os.write(1, burst)
"""


def test_a_link_that_holds_back_large_replies_is_given_more_time(job, monkeypatch, tmp_path):
    monkeypatch.setattr(connection, "DEAD_AFTER_S", 1.5)
    script = install(tmp_path / "hold.py", HOLDS_BACK_LARGE_REPLIES)
    with closing(open_source([], via=[f"{sys.executable} {script}"])) as source:
        (tmp_path / "hold.py.slow").touch()
        job.advance(300)
        job.flush()
        until(source.latest, lambda now: "Reconnecting" in "".join(now.notices))
        assert "Reconnecting" not in "".join(caught_up(source, job).notices)


@pytest.mark.parametrize("route", [{"ssh": [sshd.BEHIND]}, {"via": ["ssh box"]}], ids=str)
def test_a_refused_key_is_not_tried_again_nor_is_an_empty_password(box, job, route):
    with closing(open_source([], **route)) as source:
        caught_up(source, job)
        (box.folder / "authorized_keys").write_text("")
        config = box.folder / "sshd_config"
        config.write_text("PasswordAuthentication yes\n" + config.read_text())  # the first counts
        box.cut()
        box.up = True
        last = until(source.latest, lambda now: "Attach again" in "".join(now.notices))
        assert "Permission denied" in last.notices[0]
    assert "Failed password" not in (box.folder / "log").read_text()


def test_ssh_may_prompt_before_the_screen_but_never_over_it(box, job):
    lock = ["ssh-keygen", "-p", "-a", "1", "-N", "open sesame", "-f", box.folder / "user_key"]
    subprocess.run(lock, check=True, capture_output=True)
    settings = {"TERM": "xterm-256color", "SSH_ASKPASS_REQUIRE": "never"}
    viewer = pexpect.spawn(STEPTOP, ["--ssh", "box"], env={**os.environ, **settings}, timeout=60)
    with closing(viewer):
        viewer.setwinsize(40, 200)
        viewer.expect("Enter passphrase")
        viewer.sendline("open sesame")
        viewer.expect("Overview")
        box.cut()
        box.up = True
        assert viewer.expect(["Permission", "passphrase"]) == 0
        viewer.send("q")
        viewer.expect(pexpect.EOF)
    assert viewer.exitstatus == 0


def test_list_and_report_say_the_same_over_ssh(box, job):
    job.finish()
    for command in (["list", "--json"], ["report", "train", "--json"]):
        here, there = steptop(*command), steptop(*command, "--ssh", "box")
        assert (there.returncode, there.stderr) == (0, "")
        assert json.loads(there.stdout) == json.loads(here.stdout) != []


def test_it_is_found_by_its_note_past_one_that_is_broken(box):
    record(box.home / "it's mine.steptop", Simulation().ticks(8))
    wanted = ["~/it's mine.steptop"]
    with pytest.raises(SourceError, match=r"not found on box; install version .* or set STEPTOP_"):
        open_source(wanted, ssh=["box"])
    broken = install(box.home / "gone/bin/steptop", "#!/gone/python\n")
    install(box.home / ".local/share/steptop/command", f"{broken}\n")
    install(box.home / "Library/Application Support/steptop/command", f"{STEPTOP}\n")
    with closing(open_source(wanted, ssh=["box"], via=["env STEPTOP_DATA_DIR="])) as source:
        assert source.latest().link == "ended"


def test_a_host_that_cannot_be_reached_gets_one_line(box):
    box.cut()
    done = steptop("attach", "--ssh", "box")
    assert done.returncode == 2
    assert done.stderr.startswith("steptop: cannot reach box: ")
    assert done.stderr.endswith("check that `ssh box` works\n")
    assert done.stderr.count("\n") == 1


def test_a_host_is_never_taken_for_an_option_of_ssh(box, tmp_path):
    with pytest.raises(SourceError, match="cannot reach"):
        open_source([], ssh=["-V"])


def other_version(tmp_path, changes):
    lines = [
        f"#!{sys.executable}",
        "import steptop.version; steptop.version.__version__ = '99.0'",
        "from steptop_tui.sources.remote import protocol",
        changes,
        "from steptop_tui.cli import main; main()",
    ]
    return str(install(tmp_path / "other/steptop", "\n".join(lines)))


def test_another_version_works_with_a_notice_where_it_can(job, tmp_path, monkeypatch):
    monkeypatch.setenv("STEPTOP_REMOTE_PATH", other_version(tmp_path, ""))
    with closing(open_source([], via=["env"])) as source:
        assert "has steptop 99.0" in caught_up(source, job).notices[-1]


def test_an_incompatible_version_is_named(job, tmp_path, monkeypatch):
    path = other_version(tmp_path, "protocol.fingerprint = lambda kind: b'other'")
    monkeypatch.setenv("STEPTOP_REMOTE_PATH", path)
    with pytest.raises(SourceError, match=f"has steptop 99.0 at {path}.*install the same on both"):
        open_source([], via=["env"])


@pytest.mark.parametrize(
    ("via", "words"),
    [
        ("no-such-tool exec", "cannot run no-such-tool: no such file"),
        ("sh -c 'echo no such pod >&2; exit 1'", "cannot start steptop on .*: no such pod"),
        ("sh -c 'exec \"$0\" </dev/null'", "pass on its input"),
        ("docker 'exec", "cannot read --via .*no closing quotation"),
        (" ", "is empty"),
    ],
)
def test_a_command_that_leads_nowhere_says_why(via, words):
    with pytest.raises(SourceError, match=words):
        open_source([], via=[via])


def test_the_remote_host_s_refusal_is_passed_on(job):
    with pytest.raises(
        SourceError, match="on `env`, there is no file or run named 'nope'"
    ) as error:
        open_source(["nope"], via=["env"])
    assert "`steptop list --via env`" in str(error.value)


def test_a_suggested_replay_reaches_the_same_host():
    said = "no run is live; the latest was a.py: `steptop replay 1abcdef0`"
    assert Route("box", "docker exec -i c").advising(said) == (
        said[:-1] + " --ssh box --via 'docker exec -i c'`"
    )


def test_the_choice_on_one_host_settles_it_on_the_others(tmp_path, monkeypatch):
    vias, jobs = [], {}
    for rank in (0, 1):
        place = {
            "STEPTOP_RUNTIME_DIR": f"{paths.runtime_dir()}/{rank}",
            "STEPTOP_DATA_DIR": f"{tmp_path}/{rank}",
        }
        vias.append("env " + " ".join(f"{name}={value}" for name, value in place.items()))
        with monkeypatch.context() as patch:
            for name, value in place.items():
                patch.setenv(name, value)
            for job_id in "ab":
                path = tmp_path / f"{job_id}{rank}.steptop"
                jobs[job_id, rank] = LiveJob(path, rank=rank, job_id=job_id)
                jobs[job_id, rank].flush()
    asked = []

    def choose(runs):
        asked.append(runs)
        return next(run for run in runs if run.job_id == "b")

    try:
        with closing(open_source([], via=vias[::-1], choose=choose)) as source:
            assert source.latest().hosts == (jobs["b", 0].state, jobs["b", 1].state)
        assert len(asked) == 1
    finally:
        for one in jobs.values():
            one.vanish()


def test_a_prompt_is_answered_and_the_log_is_read_from_afar(box, tmp_path):
    script = write_script(tmp_path, "print('x\\n' * 50_000); print('got', input('sure? '))")
    options = {"env": {**os.environ, "TERM": "xterm"}, "timeout": 90}
    with pexpect.spawn(STEPTOP, ["run", str(script)], **options) as screen:
        screen.expect("Input >")
        screen.sendintr()
        screen.expect("Interrupt the job")
        screen.send("q")
        screen.expect(pexpect.EOF)
    follow = [STEPTOP, "logs", "--follow", "--ssh", "box"]
    with (
        open(tmp_path / "followed", "w") as followed,
        subprocess.Popen(follow, stdout=followed) as logs,
        pexpect.spawn(STEPTOP, ["attach", "--ssh", "box"], **options) as screen,
    ):
        try:
            screen.expect_exact("sure?")
            until(lambda: (tmp_path / "followed").read_text().endswith("sure? "))
            screen.send("yes\r")
            screen.expect("got yes")
            assert logs.wait(60) == 0
        finally:
            logs.kill()
    assert (tmp_path / "followed").read_text() == "x\n" * 50_000 + "\nsure? yes\ngot yes\n"


@pytest.mark.parametrize("route", [{"ssh": ["box"]}, {"via": ["ssh box"]}])
def test_leaving_spares_the_users_other_logins(box, job, route):
    with open(box.folder / "ssh_config", "a") as config:
        config.write(f"ControlMaster auto\nControlPath {paths.runtime_dir()}/master\n")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with closing(open_source([], **route)):
        other = subprocess.Popen(["ssh", "box", "cat"], **pipes)
        assert other.stdout.read(7) == b"Welcome"
    assert other.communicate(b"still here", timeout=60)[0].endswith(b"still here")


def test_a_dead_master_of_the_users_is_passed_by(box, job, monkeypatch):
    monkeypatch.setattr(connection, "DEAD_AFTER_S", 1.5)
    with open(box.folder / "ssh_config", "a") as config:
        config.write(f"ControlMaster auto\nControlPath {paths.runtime_dir()}/master\n")
    with subprocess.Popen(["ssh", "box", "cat"], stdin=-1, stdout=-1) as master:
        try:
            assert master.stdout.read(7) == b"Welcome"
            with closing(open_source([], ssh=["box"])) as source:
                box.strand()
                job.advance(5)
                job.flush()
                assert caught_up(source, job).link == "live"
        finally:
            master.kill()


def test_settings_that_do_not_suit_are_overridden(box, job):
    with open(box.folder / "ssh_config", "a") as config:
        config.write("IgnoreUnknown StdinNull\nStdinNull yes\nForwardX11 yes\n")
    program, *arguments = Route("box").command(may_prompt=False)
    settings = subprocess.check_output([program, "-G", *arguments], text=True).splitlines()
    assert {"forwardx11 no", "serveraliveinterval 5"} <= set(settings)
    with closing(open_source([], ssh=["box"])) as source:
        assert caught_up(source, job).link == "live"


WANTS_A_TOUCH = """#!/bin/sh
[ "$1" = -G ] && exit
[ -t 2 ] && echo "Confirm user presence for key" >&2
exec sh
"""


def test_the_request_to_touch_a_security_key_is_passed_on(job, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("STEPTOP_REMOTE_PATH", STEPTOP)
    ssh = install(tmp_path / "ssh", WANTS_A_TOUCH)
    open_source([], via=[str(ssh)]).close()
    assert "Confirm user presence" in capsys.readouterr().err
    notice = {**without_prompts(), "SSH_ASKPASS_PROMPT": "none"}
    asks = ["sh", "-c", '"$SSH_ASKPASS" "Confirm user presence"; echo alive']
    assert subprocess.check_output(asks, env=notice) == b"alive\n"


def test_tcshs_login_path_is_searched(job, tmp_path):
    like_tcsh = f'#!/bin/sh\n[ "$*" = -l ] && PATH={os.path.dirname(STEPTOP)}:$PATH exec sh\n'
    shell = install(tmp_path / "tcsh", like_tcsh)
    via = f"env PATH=/usr/bin:/bin SHELL={shell} HOME={tmp_path}"
    with closing(open_source([], via=[via])) as source:
        assert caught_up(source, job).link == "live"


def test_another_users_job_is_pointed_to(tmp_path, monkeypatch):
    (tmp_path / "steptop-4242").mkdir()
    monkeypatch.setattr(paths, "wanted_runtime_dir", lambda: tmp_path / f"steptop-{os.getuid()}")
    with pytest.raises(SourceError, match="docker exec -i -u 4242"):
        open_source([])

"""The search and the choice, against loaders that exist only as arithmetic."""

import math
import random
from dataclasses import replace

import pytest

from steptop.tuner import text
from steptop.tuner.results import (
    StepProfile,
    Subject,
    Trial,
    TrialSettings,
    TuneRequest,
    Tuning,
    TuningEnded,
)
from steptop.tuner.search import Machine, Measurement, Search

BATCHES = 500


def own(workers, method="fork", **others):
    return (
        TrialSettings(workers, 32, False, 2, method, **others) if workers else TrialSettings(0, 32)
    )


def world(fetch_s, step_s, cpu_s=0.0, cores=8, lanes=math.inf, costs=None, fails=None):
    """`lanes` is how many reads the disk serves at once, of which the model knows nothing."""

    def measure(settings):
        workers = settings.num_workers
        if fails and fails(settings):
            return "crashed: on purpose"
        supply_s = max(fetch_s / min(max(workers, 1), lanes), cpu_s / cores)
        pace_s = max(supply_s, step_s) if workers else fetch_s + step_s
        launch_s, exit_s = (costs or {}).get(settings.multiprocessing_context, (0.01, 0.005))
        crowded_s = supply_s * max(workers, 1)
        return Measurement(
            batches=BATCHES,
            samples=BATCHES * 32,
            startup_s=crowded_s + workers * launch_s,
            restart_s=crowded_s,
            body_s=(BATCHES - 1) * pace_s + step_s,
            batch_s=pace_s,
            teardown_s=workers * exit_s,
            fetch_s=crowded_s,
            fetch_cpu_s=cpu_s,
        )

    return measure


def search(start, measure, step_s, cores=8, methods=("fork",), demand=None, **request):
    tuning, tried = Tuning(TuneRequest(**request)), []
    demand = demand or StepProfile(step_s, steps=16)
    tuning.take(Subject(start, methods[0], BATCHES, demand))

    def counted(settings):
        tried.append(settings)
        return measure(settings)

    machine = Machine(cores, 10**11, methods)
    Search(start, demand, tuning.request, machine, counted, tuning.take).run()
    tuning.take(TuningEnded())
    return tuning, tried


def test_the_prediction_leads_straight_to_enough_workers():
    tuning, tried = search(own(0), world(0.108, 0.01), 0.01)
    assert [one.num_workers for one in tried] == [0, 11]
    assert tuning.speedup == pytest.approx(11.5, rel=0.05)
    assert "DataLoader(..., num_workers=11" in text.summary(tuning)


def test_a_loader_that_keeps_up_is_left_alone():
    tuning, tried = search(own(1), world(0.02, 0.05), 0.05)
    assert tried == [own(1)]
    assert tuning.as_dict()["arguments"] == {}
    assert "Nothing tried beats the loader's own settings." in text.summary(tuning)


def test_of_two_that_tie_the_cheaper_wins():
    tuning, _ = search(own(16), world(0.09, 0.05), 0.05)
    assert tuning.as_dict()["arguments"] == {"num_workers": 2}
    assert "tie and cost less" in " ".join(text.summary(tuning).split())


def test_a_step_that_fills_the_cores_is_tried_without_workers():
    def measure(settings):
        crowded = world(0.02, 0.019, 0.008, cores=2)
        return (crowded if settings.num_workers else world(0.008, 0.007, 0.008))(settings)

    demand = StepProfile(0.007, 0.014, steps=16)
    tuning, _ = search(own(8), measure, 0.007, cores=2, demand=demand)
    assert tuning.best.settings.num_workers == 0


def test_a_saturated_disk_gets_no_more_workers_than_it_can_serve():
    tuning, _ = search(own(0), world(0.2, 0.005, lanes=4), 0.005)
    assert tuning.best.settings.num_workers == 4


@pytest.mark.parametrize("seed", range(60))
def test_the_choice_is_as_good_as_a_sweeps_in_a_few_trials(seed):
    chance = random.Random(seed)
    step_s, cores = chance.uniform(0.005, 0.1), chance.choice([2, 4, 16])
    fetch_s = step_s * chance.uniform(0.01, 14)
    cpu_s, lanes = fetch_s * chance.choice([0, 0.5, 1]), chance.choice([2, 5, math.inf])
    measure = world(fetch_s, step_s, cpu_s, cores, lanes)
    start = own(chance.choice([0, 1, 4, 12]))
    tuning, tried = search(start, measure, step_s, cores)
    sweep, _ = search(start, measure, step_s, cores, workers=tuple(range(33)))
    assert tuning.best.samples_per_s >= 0.95 * max(one.samples_per_s for one in sweep.trials)
    assert len(tried) <= 9


@pytest.mark.parametrize(("epochs", "kept", "overhead_s"), [(1, False, 12), (10, True, 1.2)])
def test_startup_and_teardown_count_at_their_share(epochs, kept, overhead_s):
    measure = world(0.09, 0.05, costs={"fork": (1.0, 5.0)})
    tuning, _ = search(own(2), measure, 0.05, epochs=epochs)
    assert tuning.best.settings.persistent_workers is kept
    assert tuning.best.epoch_s == pytest.approx(BATCHES * 0.05 + 0.09 + overhead_s)


def test_workers_are_not_kept_where_the_dataset_may_change():
    costly = world(0.09, 0.05, costs={"fork": (1.0, 5.0)})
    tuning, _ = search(own(2), lambda settings: replace(costly(settings), may_change=True), 0.05)
    assert not tuning.best.settings.persistent_workers
    assert any(row.changes_data and row.settings.persistent_workers for row in tuning.trials)


def test_the_json_has_the_catches_that_the_text_has():
    tuning, _ = search(own(0), world(0.09, 0.05, costs={"fork": (1.0, 5.0)}), 0.05)
    tuning.take(TuningEnded("crashed"))
    notes = tuning.as_dict()["notes"]
    assert [note.split()[0] for note in notes] == ["Each", "Persistent", "The"]
    assert " ".join(text.summary(tuning).split()).endswith(" ".join(notes))


def test_another_start_method_is_tried_only_where_starting_is_costly():
    methods = ("spawn", "fork", "forkserver")
    costly = world(
        0.09,
        0.05,
        costs={"spawn": (1.0, 5.0)},
        fails=lambda settings: settings.multiprocessing_context == "fork",
    )
    tuning, _ = search(own(2, "spawn"), costly, 0.05, methods=methods, epochs=1)
    assert tuning.as_dict()["arguments"] == {"multiprocessing_context": "forkserver"}
    _, tried = search(own(2, "spawn"), world(0.09, 0.05), 0.05, methods=methods)
    assert {one.multiprocessing_context for one in tried} == {"spawn"}


def test_after_a_failure_the_search_goes_on_below_it():
    measure = world(0.115, 0.01, fails=lambda settings: settings.num_workers > 6)
    tuning, _ = search(own(0), measure, 0.01)
    assert tuning.best.settings.num_workers == 6
    assert "crashed: on purpose" in text.summary(tuning)


def test_where_no_worker_can_run_it_gives_up_soon():
    tuning, tried = search(own(0), world(0.3, 0.01, fails=lambda one: one.num_workers), 0.01)
    assert tuning.best is tuning.own
    assert len(tried) <= 3


def test_uneven_batches_get_a_longer_queue():
    even = world(0.09, 0.05)

    def measure(settings):
        run = even(settings)
        loss = 1 + (0.4 if settings.prefetch_factor == 2 else 0)
        figures = {"batch_s": run.batch_s * loss, "body_s": run.body_s * loss, "spread": 1.0}
        return Measurement(**{**vars(run), **figures})

    tuning, _ = search(own(2), measure, 0.05, workers=(2,))
    assert tuning.as_dict()["arguments"] == {"prefetch_factor": 4}


@pytest.mark.parametrize(("saves_s", "pinned"), [(None, False), (0.0001, False), (0.01, True)])
def test_pinning_is_tried_where_it_would_shorten_the_copy(saves_s, pinned):
    def measure(settings):
        return world(0.02, 0.04 if settings.pin_memory else 0.05)(settings)

    demand = StepProfile(0.05, device="cuda:0", steps=16, pinning_saves_s=saves_s)
    tuning, _ = search(own(1), measure, 0.05, demand=demand)
    assert tuning.best.settings.pin_memory is pinned


def test_a_narrow_lead_is_measured_again_and_may_vanish():
    steps_s = iter([0.053, 0.05, 0.048, 0.051])
    tuning, tried = search(own(1), lambda one: world(0.02, next(steps_s))(one), 0.05, workers=(2,))
    assert [one.num_workers for one in tried] == [1, 2, 1, 2]
    assert tuning.best is tuning.own


def test_the_table_fits_its_width_and_keeps_a_users_text_plain():
    tuning, _ = search(own(0), world(0.115, 0.01), 0.01)
    tuning.take(Trial(own(3), error="crashed: \x1b[2J[bold]bad\x07 " + "word " * 30))
    tuning.take(Trial(TrialSettings(2, 64, True, 8, "forkserver", True), samples_per_s=9.0))
    printed = text.summary(tuning, encoding="ascii")
    assert printed.isascii() and "\x1b" not in printed and "[bold]bad" in printed
    assert max(map(len, printed.splitlines())) <= 80
    assert "###" in printed

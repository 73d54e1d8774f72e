"""The check and the timing on first use, here on the interpreter if there is no GPU."""

from unittest import mock

import pytest
import torch

import attnpass
from attnpass.lowering.cuda.flash import trials, verdict
from attnpass.lowering.cuda.flash.variant import Bias, Variant
from attnpass.lowering.planned import Flag
from tests.lowering.cuda.runs import DEVICE

PLAIN = Variant(torch.float16, 16, 16)
HAND_WRITTEN = int(Flag.HIDDEN_ADDS_SCORE | Flag.HIDDEN_ADDS_BIAS | Flag.EMPTY_IS_NAN)
EVERYTHING = Variant(torch.float32, 8, 24, HAND_WRITTEN, int(Bias.DENSE), torch.float32, *[True] * 4)


@pytest.fixture(autouse=True)
def _small_and_fresh(tmp_path, monkeypatch):
    monkeypatch.setenv("ATTNPASS_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(verdict, "_LONG", 40)
    monkeypatch.setattr(verdict, "_SHORT", 34)
    monkeypatch.setattr(verdict, "_warned_of", set())
    monkeypatch.setattr(trials.Race, "HEADS", 1)


def in_a_new_process(variant=PLAIN, name="a GPU"):
    verdict._verdict.cache_clear()
    return verdict.remembered(variant, False, torch.device(DEVICE), name)


@pytest.mark.parametrize(
    "variant",
    [
        EVERYTHING,
        pytest.param(Variant(torch.float16, 16, 16, int(Flag.EMPTY_IS_NAN | Flag.WIDE_OUTPUT)), marks=pytest.mark.slow),
        pytest.param(
            Variant(torch.float16, 16, 16, int(Flag.FLOAT16_SCORES) | HAND_WRITTEN, fills=True), marks=pytest.mark.slow
        ),
        pytest.param(
            Variant(torch.float16, 8, 8, int(Flag.BIAS_BY_DISTANCE), int(Bias.BY_DISTANCE), torch.float16),
            marks=pytest.mark.slow,
        ),
    ],
)
def test_a_right_kernel_passes_its_check(variant):
    state = torch.get_rng_state()
    trials.check(variant, True, torch.device(DEVICE), verdict.Tuning.default(PLAIN).tilings)
    assert torch.get_rng_state().equal(state)


def test_a_verdict_is_reached_once_for_each_device_and_a_damaged_one_again(tmp_path):
    with mock.patch.object(trials, "check") as check:
        first = in_a_new_process()
        assert (in_a_new_process(), check.call_count) == (first, 1)
        (stored,) = tmp_path.glob("*.json")
        stored.write_text('{"tilings": [12')
        in_a_new_process()
        in_a_new_process(name="another GPU")
    assert check.call_count == 3


@pytest.mark.parametrize("ours", [1.0, 3.0])
def test_the_timing_says_what_a_launch_and_a_plan_cost(ours):
    def seconds(call, device):
        return {"sdpa": 2.0, "plan": 4.0}.get(getattr(call, "__name__", ""), ours)

    with mock.patch.object(trials, "check"), mock.patch.object(verdict.cache, "seconds", seconds):
        found = in_a_new_process()
    assert (found.launch_cost, found.plan_cost, found.is_slower) == (800 * ours, 3200, ours > 2)


def test_a_wrong_kernel_gives_one_warning_and_is_declined(monkeypatch):
    right = trials.Trial.ours
    monkeypatch.setattr(trials.Trial, "ours", lambda *args: [x.roll(1, 2) for x in right(*args)])
    with pytest.warns(attnpass.AttnpassWarning, match="is off by"), pytest.raises(attnpass.Declined):
        in_a_new_process()
    with pytest.raises(attnpass.Declined, match="failed its check"):
        in_a_new_process()


def test_a_kernel_that_does_not_build_is_tried_again_by_the_next_process(tmp_path, monkeypatch):
    monkeypatch.setattr(trials.Trial, "ours", mock.Mock(side_effect=RuntimeError("no C compiler")))
    with pytest.warns(attnpass.AttnpassWarning, match="no C compiler"), pytest.raises(attnpass.Declined):
        in_a_new_process()
    assert not list(tmp_path.glob("*.json"))

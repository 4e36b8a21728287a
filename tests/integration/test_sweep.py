"""A complete local sweep through submitit, and the commands that read its outputs."""

import json
import shutil
import subprocess
import sys

import h5py
import numpy as np
import pytest

from reggaze.data.synthetic import scenes
from reggaze.store.run_directory import RunDirectory
from tests.support.cli import SHORT_SWEEP_OVERRIDES, get_single, run_cli, run_cli_json_lines


def build_sweep_arguments(output_directory, *extra_arguments):
    return ["sweep", "smoke", "--out", output_directory, *SHORT_SWEEP_OVERRIDES, *extra_arguments]


@pytest.fixture(scope="module")
def sweep_directory(tmp_path_factory):
    """The output of a finished sweep. Its name has characters that are special to shells, glob and Slurm."""
    output_directory = tmp_path_factory.mktemp("sweep") / "my results $(x) [1] 100%"
    command = [sys.executable, "-m", "reggaze.launch", *build_sweep_arguments(output_directory)]
    process = subprocess.run(command, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    return output_directory


@pytest.fixture(scope="module")
def speaker_run_path(sweep_directory):
    return get_single(sweep_directory.glob("runs/gaze-shaping-seed0-*"))


@pytest.fixture(scope="module")
def exported_episodes(speaker_run_path):
    return run_cli_json_lines("export", speaker_run_path)


def test_report_lists_every_system_and_marks_it_as_simulated(sweep_directory):
    results = json.loads((sweep_directory / "report/results.json").read_text())
    overall_rows = {row["speaker"]: row for row in results["rows"] if row["dataset"] == "overall"}
    assert list(overall_rows) == ["Human", "Base", "Gaze-Shaping"]
    assert (overall_rows["Human"]["d_pi"], overall_rows["Base"]["d_pi"]) == pytest.approx((0, 2**0.5))
    assert [seed_row["seed"] for seed_row in overall_rows["Gaze-Shaping"]["by_seed"]] == [0, 1]
    assert all(row["simulated"] for row in results["rows"])
    assert "Human (simulated)" in (sweep_directory / "report/results.txt").read_text()
    assert (sweep_directory / "report/accuracy_length.pdf").read_bytes().startswith(b"%PDF")
    assert json.loads(run_cli("report", sweep_directory, "--json").stdout) == results


def test_relaunch_in_a_moved_output_directory_runs_nothing(sweep_directory, tmp_path):
    moved_directory = shutil.copytree(sweep_directory, tmp_path / "moved")

    def get_modification_times():
        paths = moved_directory.glob("runs/*/**/*")
        return {path: path.stat().st_mtime_ns for path in paths if path.name != "run.json"}

    modification_times = get_modification_times()
    assert "7 are already done" in run_cli(*build_sweep_arguments(moved_directory)).stderr
    assert get_modification_times() == modification_times
    runs = json.loads(run_cli(*build_sweep_arguments(moved_directory, "--dry-run", "--json")).stdout)["runs"]
    assert [run["kind"] for run in runs] == ["sft", "rl", "rl", *["eval"] * 4, "report"]
    assert all(run["state"] == "done" and (moved_directory / run["path"]).is_dir() for run in runs[:-1])


def test_every_rollout_is_stored_in_order(exported_episodes):
    ids_and_steps = [(episode["id"], episode["step"]) for episode in exported_episodes]
    # The run has 6 steps of 4 episodes each.
    assert ids_and_steps == [(index, index // 4 + 1) for index in range(24)]
    for episode in exported_episodes:
        assert episode["image"] and episode["prompt"] and episode["simulated"]
        text_tokens = episode["tokens"][:-1] if episode["ended"] else episode["tokens"]
        assert "".join(text_tokens).strip() == episode["text"]
        for column in ("token_ids", "rewards", "advantages", "logprobs", "kl"):
            assert len(episode[column]) == len(episode["tokens"]) == len(episode["gaze"]) - 1


def test_rescore_reproduces_the_stored_rewards(speaker_run_path, exported_episodes, tmp_path):
    jsonl_path = tmp_path / "episodes.jsonl"
    jsonl_path.write_text("".join(json.dumps(episode) + "\n" for episode in exported_episodes))
    expected = [{"id": episode["id"], "rewards": episode["rewards"]} for episode in exported_episodes]
    for source in (speaker_run_path, jsonl_path):
        assert run_cli_json_lines("rescore", source, "--reward", "shaping") == expected


def test_plain_h5py_reads_a_rollout_shard(speaker_run_path, exported_episodes):
    with h5py.File(speaker_run_path / "rollouts/step-000006.h5") as file:
        assert (file.attrs["kind"], file.attrs["format_version"]) == ("rollouts", 1)
        # Read the scanpath of episode 3. It is the slice of `values` between offsets 3 and 4.
        start, stop = file["rollouts/gaze/offsets"][3:5]
        gaze = file["rollouts/gaze/values"][start:stop]
    expected_gaze = [fixation or [np.nan, np.nan] for fixation in exported_episodes[3]["gaze"]]
    np.testing.assert_array_equal(gaze, expected_gaze)


def test_checkpoint_with_the_highest_validation_reward_is_selected_and_kept(speaker_run_path):
    run = RunDirectory(speaker_run_path)
    reward_by_step = {validation["step"]: validation["reward"] for validation in run.result.validations}
    assert list(reward_by_step) == [0, 2, 4, 6]
    # Ties go to the later step. Step 0, the untrained model, is not a candidate.
    _, best_step = max((reward, step) for step, reward in reward_by_step.items() if step > 0)
    assert run.result.best_step == best_step and set(run.checkpoints) == {best_step, 6}


def test_checkpoint_file_permissions_follow_the_umask(sweep_directory):
    paths = sweep_directory.glob("runs/*/checkpoints/**/*")
    modes = {path.stat().st_mode for path in paths if path.is_file()}
    assert modes == {(sweep_directory / "report/results.json").stat().st_mode}


def test_refer_and_gaze_accept_a_run_directory_as_model(sweep_directory, speaker_run_path, tmp_path):
    scene = scenes.sample_scene(np.random.default_rng(0))
    target, image_path = scene[0], tmp_path / "scene.png"
    scenes.draw_scene(scene).save(image_path)
    box = ",".join(map(str, target.box))
    (utterance,) = run_cli_json_lines(
        "refer", image_path, "--model", speaker_run_path, "--box", box, "--greedy", "--json"
    )
    assert utterance.keys() == {"text", "token_ids"}
    matching_objects = scenes.find_matching_objects(scene, utterance["text"].split())
    # The description fits the target, and rules out at least one other object.
    assert target in matching_objects and matching_objects != scene

    listener_run_path, plot_path = get_single(sweep_directory.glob("runs/listener-*")), tmp_path / "gaze.png"
    # Matplotlib would fail if it parsed "$\x$" as math text.
    (prediction,) = run_cli_json_lines(
        "gaze", image_path, "blue $\\x$ circle", "--model", listener_run_path, "--plot", plot_path, "--json"
    )
    assert "".join(prediction["tokens"]) == " blue $\\x$ circleEOS"
    assert len(prediction["gaze"]) == len(prediction["tokens"]) + 1
    assert plot_path.read_bytes().startswith(b"\x89PNG")
    stderr = run_cli("gaze", image_path, "blue", "--model", speaker_run_path, expected_status=2).stderr
    assert "a listener is needed" in stderr


def test_failed_speaker_does_not_stop_other_runs_and_is_named_in_the_report(sweep_directory, tmp_path):
    output_directory = shutil.copytree(sweep_directory, tmp_path / "outputs")
    # The reward divides by zero if a box is at least 50 pixels wide. The check at launch uses narrower boxes,
    # so the reward fails only during training.
    (tmp_path / "custom.py").write_text(
        "def failing(episode):\n    return [1 / (episode.box.width < 50)] * len(episode.tokens)\n"
    )
    overrides = ["seeds=0", "axes.reward.name=['custom:failing', shaping]"]
    stderr = run_cli(
        *build_sweep_arguments(output_directory, *overrides), expected_status=2, cwd=tmp_path
    ).stderr
    assert "ZeroDivisionError" in stderr and "custom.py, line 2" in stderr
    runs = json.loads(run_cli("status", output_directory, "--json").stdout)["runs"]
    assert "ZeroDivisionError" in str(get_single(run["last_lines"] for run in runs if run["last_lines"]))
    report = (output_directory / "report/results.txt").read_text()
    assert "Gaze-Shaping" in report and "Left out: gaze-failing-seed0" in report

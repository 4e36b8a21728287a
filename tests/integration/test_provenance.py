"""A result is valid only while the weights, code and precision that produced it are unchanged.

A run is stale if the weights of a model that it depends on have changed since it ran. A run's identity is the
hash of its settings, which is the suffix of its directory name.

The `project` fixture is a finished sweep with a listener and a speaker named Gaze-length. It evaluates that
speaker and the two d_pi baselines, Human and Base (the untrained model). `project.get_scores()` returns each
speaker's (accuracy, length, d_pi).
"""

import json
import os
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from reggaze.data.records import read_records
from reggaze.report.results import ReportSources, compute_results
from reggaze.store.digests import compute_model_digest
from reggaze.store.model_resolver import WORLD_BASE_DIRECTORY
from reggaze.store.provenance import read_provenance
from tests.support.cli import get_single
from tests.support.fake_downloads import make_hub_snapshot
from tests.support.small_project import Project

# The environment variable DRIFT=-1 negates the project's reward. Like nondeterminism on a GPU, this changes
# the trained weights but not the run's identity.
NEGATED_REWARD_ENV = {"DRIFT": "-1"}
SPEAKER_GLOB, EVALUATION_GLOB = "gaze-length-seed0-*", "eval-gaze-length-seed0-*"
# This override changes floating-point rounding, and thus the listener's weights, but not its identity.
LISTENER_ROUNDING_OVERRIDE = "listener.runtime.micro_batch=1"
# `project.run(..., setup=SCRIPT)` executes one of these scripts in the CLI's process, before the command.
STOP_AFTER_ONE_STEP = """
import signal, reggaze.launch.debug as debug
def interrupt_after_step(handler):
    handler.is_training = True
    signal.raise_signal(signal.SIGINT)
debug._StopSignalHandler.mark_training = interrupt_after_step
"""
RESOLVE_AUTO_TO_BF16 = """
import reggaze.models.loader as loader
loader.resolve_precision = lambda precision: "bf16" if precision == "auto" else precision
"""


@pytest.fixture(scope="module")
def negated_reward_scores(fork_runner, finished_project, tmp_path_factory):
    """The scores of the project when it is trained from scratch with NEGATED_REWARD_ENV."""
    fresh_project = Project.create(tmp_path_factory.mktemp("drifted") / "project", fork_runner)
    fresh_project.launch(env=NEGATED_REWARD_ENV)
    assert fresh_project.get_scores()["Gaze-length"] != finished_project.get_scores()["Gaze-length"]
    return fresh_project.get_scores()


def list_archived_runs(project):
    """Return the directory names of the archived runs, without their identity suffix."""
    return sorted(path.name.rsplit("-", 1)[0] for path in project.path.glob("out/archive/*/runs/*"))


def prepare_speaker_debug_command(project, **overrides):
    """Write the speaker's config with `overrides`, and return the `debug` command that trains it."""
    config = project.get_run(SPEAKER_GLOB).metadata.raw_config
    config |= {"data": "boxes.h5", "listener": str(project.get_run("listener-*").path)} | overrides
    (project.path / "speaker.yaml").write_text(json.dumps(config))
    return ["debug", "speaker.yaml", "--out", "out"]


def test_result_records_input_digests_and_precision(project):
    listener, speaker, evaluation = map(project.get_run, ("listener-*", SPEAKER_GLOB, EVALUATION_GLOB))
    assert speaker.result.weights == compute_model_digest(speaker.best_checkpoint)
    assert read_provenance(speaker).weights["listener"] == listener.result.weights
    assert read_provenance(evaluation).weights == {"speaker": speaker.result.weights}
    assert read_provenance(speaker).precision == read_provenance(evaluation).precision == "fp32"


@pytest.mark.parametrize("deleted_globs", [[SPEAKER_GLOB], [SPEAKER_GLOB, EVALUATION_GLOB], ["listener-*"]])
def test_retraining_a_deleted_run_updates_all_dependent_scores(project, negated_reward_scores, deleted_globs):
    for pattern in deleted_globs:
        shutil.rmtree(project.get_run(pattern).path)
    project.launch(env=NEGATED_REWARD_ENV)
    assert project.get_scores() == negated_reward_scores


def test_evaluation_is_stale_after_debug_command_retrains_its_speaker(project, negated_reward_scores):
    arguments = prepare_speaker_debug_command(project)
    shutil.rmtree(project.get_run(SPEAKER_GLOB).path)
    project.run(*arguments, env=NEGATED_REWARD_ENV)

    assert "Gaze-length" not in project.get_scores()
    assert "is stale: its speaker gaze-length-seed0" in " ".join(project.compute_results().notes)
    assert project.get_states()["eval-gaze-length-seed0"] == "pending"
    project.launch()
    assert project.get_scores() == negated_reward_scores
    assert list_archived_runs(project) == ["eval-gaze-length-seed0"]


def test_changed_listener_weights_make_speakers_and_their_evaluations_stale(project):
    path = project.get_run("listener-*").best_checkpoint / "adapter_model.safetensors"
    save_file({name: 2 * weight for name, weight in load_file(path).items()}, path)

    pending_runs = {name for name, state in project.get_states().items() if state == "pending"}
    assert pending_runs == {"gaze-length-seed0", "eval-gaze-length-seed0"}
    assert [row["name"] for row in project.compute_results().training] == ["Listener"]
    arguments = ["debug", "demo-evaluation", f"speaker={project.get_run(SPEAKER_GLOB).path}", "--out", "out"]
    assert "is stale" in project.run(*arguments, "datasets.simulated-scenes=test.h5", expected_status=2)


def test_unfinished_speaker_restarts_when_its_listener_is_retrained(project):
    arguments = prepare_speaker_debug_command(project, seed=1)
    project.run(*arguments, setup=STOP_AFTER_ONE_STEP, expected_status=130)
    shutil.rmtree(project.get_run("listener-*").path)

    project.launch("seeds=1")

    assert "Resuming from step" not in project.get_run("gaze-length-seed1-*").job.log_files[0].read_text()
    assert list_archived_runs(project) == ["gaze-length-seed1"]
    # The CPU reproduces the listener bit for bit, so seed 0 is still valid.
    assert set(project.get_states().values()) == {"done"}


@pytest.mark.parametrize("pattern", ["Gaze-length", "gaze-length-seed0", "gaze-*"])
def test_force_archives_and_reruns_matching_runs_and_dependents(project, negated_reward_scores, pattern):
    old_scores = project.get_scores()
    planned_runs = json.loads(project.launch("--force", pattern, "--dry-run", "--json"))["runs"]
    assert sum(run["state"] == "pending" for run in planned_runs) == 2 and not list_archived_runs(project)

    project.launch("--force", pattern, env=NEGATED_REWARD_ENV)

    assert project.get_scores() == negated_reward_scores
    assert list_archived_runs(project) == ["eval-gaze-length-seed0", "gaze-length-seed0"]
    archived_result = json.loads(
        get_single(project.path.glob("out/archive/*/runs/eval-*/result.json")).read_text()
    )
    assert archived_result["datasets"]["scenes"]["length"] == old_scores["Gaze-length"][1]


def test_force_regenerates_cached_speaker_outputs_and_rejects_unknown_run_name(project):
    project.launch("--force", "eval-base")
    assert [row["stage"] for row in project.get_run("eval-base-*").metrics] == ["generated"]
    assert "Did you mean 'Gaze-length'" in project.launch("--force", "Gaze-lenght", expected_status=2)


def test_force_is_rejected_while_a_dependent_job_runs(project):
    speaker = project.get_run(SPEAKER_GLOB)
    (speaker.path / "result.json").unlink()
    with speaker.job.lock:
        assert "already running" in project.launch("seeds=1", "--force", "listener", expected_status=2)
    assert not list_archived_runs(project)


def test_new_parsing_revision_reparses_cached_answers_without_loading_judge(project, tiny_models):
    overrides = ["judge=qwen2.5-vl", f"judge_model={tiny_models['qwen']}"]
    project.launch(
        *overrides, setup="from reggaze.store.revisions import REVISIONS; REVISIONS['judge_qwen_parsing'] = 1"
    )
    stored_scores = project.get_scores(judge="qwen2.5-vl")
    assert stored_scores["Base"][0] == 0
    assert "used revision 1 of 'judge_qwen_parsing'" in project.run("report", "out")
    setup_code = """
import reggaze.evaluation.model_judge, reggaze.metrics.grounding
reggaze.metrics.grounding.AnswerParser.parse = lambda self, answer, size, *_: (size[0] / 4, size[1] / 4)
del reggaze.evaluation.model_judge.ModelJudge
"""
    project.launch(*overrides, setup=setup_code)

    items = list(read_records(project.path / "test.h5"))
    # The patched parser always returns (84, 52.5), a quarter of the images' size of 336x210.
    hit_count = sum(
        x <= 84 <= x + width and y <= 52.5 <= y + height
        for x, y, width, height in (item["box"] for item in items)
    )
    scores = project.get_scores(judge="qwen2.5-vl")
    assert list(scores) == list(stored_scores)
    assert hit_count and scores["Base"][0] == 100 * hit_count / len(items)


def test_cached_judge_answer_is_regenerated_when_new_parser_needs_longer_text(project, tiny_models):
    def evaluate_answer_lengths(min_length):
        """Return the lengths of the judge's answers when decoding stops at `min_length` characters.

        The evaluation's run directory is then deleted, but the cache of its answers is kept.
        """
        setup_code = (
            "from reggaze.metrics.grounding import AnswerParser\n"
            f"AnswerParser.is_complete = lambda self, answer: len(answer) >= {min_length}"
        )
        project.launch(
            "judge=molmo", f"judge_model={tiny_models['smolvlm']}", "--out", "judged", setup=setup_code
        )
        evaluation = get_single(project.path.glob("judged/runs/eval-human-*"))
        lengths = [len(row["answer"]) for row in read_records(evaluation)]
        shutil.rmtree(evaluation)
        return lengths

    assert max(evaluate_answer_lengths(1)) < 30 <= max(evaluate_answer_lengths(30))


def test_new_revision_of_builtin_reward_retrains_only_runs_that_use_it(project):
    project.launch("reward.name=shaping")
    runs_before = set(project.path.glob("out/runs/*"))
    setup_code = "import reggaze.store.revisions; reggaze.store.revisions.REVISIONS['shaping'] = 2"
    assert "used revision 1 of 'shaping', and this release has 2" in project.run(
        "report", "out", setup=setup_code
    )

    project.launch("reward.name=shaping", setup=setup_code)

    added_runs = {path.name.rsplit("-", 1)[0] for path in set(project.path.glob("out/runs/*")) - runs_before}
    assert added_runs == {"gaze-shaping-seed0", "eval-gaze-shaping-seed0"}
    assert list(project.get_scores()) == ["Human", "Base", "Gaze-Shaping", "Gaze-length"]


def test_resumed_run_keeps_precision_and_records_package_versions_of_each_job(project):
    arguments = prepare_speaker_debug_command(project, seed=1)
    project.run(*arguments, setup=STOP_AFTER_ONE_STEP + RESOLVE_AUTO_TO_BF16, expected_status=130)

    assert "Resuming in bf16" in project.run(*arguments)

    run = project.get_run("gaze-length-seed1-*")
    weights = load_file(run.best_checkpoint / "adapter_model.safetensors")
    assert {weight.dtype for weight in weights.values()} == {torch.bfloat16}
    versions = json.loads((run.path / "versions.json").read_text())
    records = [*versions["earlier_attempts"], versions]
    assert [(record["attempt"]["start_step"], record["torch"]) for record in records] == [
        (0, versions["torch"]),
        (1, versions["torch"]),
    ]
    assert "trained in bf16 and others in fp32" in " ".join(project.compute_results().notes)


def test_runs_of_one_job_keep_their_stored_precisions(project):
    arguments = prepare_speaker_debug_command(project, seed=1)
    project.run(*arguments, setup=STOP_AFTER_ONE_STEP + RESOLVE_AUTO_TO_BF16, expected_status=130)
    project.launch("seeds=1", "systems={Gaze-length: {}, Other: {kl: 0.5}}", "evaluation=null")
    runs = [project.get_run(pattern) for pattern in ("gaze-length-seed1-*", "other-seed1-*")]
    assert runs[0].job.log_files == runs[1].job.log_files
    assert [read_provenance(run).precision for run in runs] == ["bf16", "fp32"]


def test_evaluation_uses_precision_of_cached_speaker_outputs(project):
    project.launch("--force", "eval-base", setup=RESOLVE_AUTO_TO_BF16)
    project.launch(
        "datasets.more=world:test",
        "evaluation.runtime.decode_batch=500",
        "speaker=null",
        "base=world:base",
        "sampling.max_tokens=12",
    )
    evaluations = project.path.glob("out/runs/eval-base-*")
    precisions = [json.loads((run / "provenance.json").read_text())["precision"] for run in evaluations]
    assert precisions == ["bf16", "bf16"]


@pytest.mark.skipif(torch.cuda.is_available(), reason="torch can use this GPU")
def test_local_job_fails_if_torch_cannot_use_its_gpu(project, tmp_path):
    (nvidia_smi := tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho GPU-0")
    nvidia_smi.chmod(0o755)
    env = {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    for arguments in (["sweep", "sweep.yaml", "seeds=1"], prepare_speaker_debug_command(project, seed=1)):
        assert "has a GPU, but torch" in project.run(*arguments, env=env, expected_status=2)
        assert not project.get_run("gaze-length-seed1-*").checkpoints
    project.launch("seeds=1", env=env | {"CUDA_VISIBLE_DEVICES": ""})


@pytest.mark.parametrize("has_pins_file", [True, False])
def test_hub_commit_is_pinned_at_first_launch(project, tiny_models, tmp_path, has_pins_file):
    def publish_commit(commit):
        shutil.copytree(
            tiny_models["smolvlm"], make_hub_snapshot(tmp_path / "hub", "lab/model", commit=commit)
        )

    def get_planned_states(*arguments):
        output = project.run(*sweep_arguments, *arguments, "--dry-run", "--json", setup=setup_code)
        return {run["state"] for run in json.loads(output)["runs"] if run["kind"] == "rl"}

    setup_code = (
        f"import huggingface_hub.constants as constants; constants.HF_HUB_CACHE = {str(tmp_path / 'hub')!r}"
    )
    sweep_arguments = ["sweep", "sweep.yaml", "speaker.model=lab/model", "evaluation=null"]
    publish_commit("a" * 40)
    project.run(*sweep_arguments, setup=setup_code)
    assert json.loads((project.path / "out/hub_revisions.json").read_text()) == {"lab/model": "a" * 40}
    if not has_pins_file:
        (project.path / "out/hub_revisions.json").unlink()

    publish_commit("b" * 40)

    assert get_planned_states() == {"done"}
    assert get_planned_states(f"speaker.model=lab/model@{'b' * 40}") == {"pending"}


def test_external_adapter_is_evaluated_again_when_its_base_changes(project, tiny_models, tmp_path):
    base = shutil.copytree(WORLD_BASE_DIRECTORY, tmp_path / "base")
    adapter = shutil.copytree(project.get_run(SPEAKER_GLOB).best_checkpoint, tmp_path / "adapter")
    config = json.loads((adapter / "adapter_config.json").read_text())
    (adapter / "adapter_config.json").write_text(
        json.dumps(config | {"base_model_name_or_path": str(base), "revision": None})
    )
    arguments = [
        "debug",
        "demo-evaluation",
        f"speaker={adapter}",
        "datasets={simulated-scenes: test.h5}",
        "--out",
        "out",
    ]
    project.run(*arguments)
    scores_before = project.get_scores()["adapter"]

    weights = load_file(base / "model.safetensors")
    save_file(
        {name: 0.5 * weight for name, weight in weights.items()}, base / "model.safetensors", {"format": "pt"}
    )

    assert "has other weights" in project.run(*arguments)
    assert project.get_scores()["adapter"] != scores_before


def test_unfinished_run_without_checkpoints_keeps_its_episodes(project):
    arguments = prepare_speaker_debug_command(project, seed=1)
    project.run(*arguments, setup=STOP_AFTER_ONE_STEP, expected_status=130)
    run = project.get_run("gaze-length-seed1-*")
    episodes = list(read_records(run.path))
    shutil.rmtree(run.path / "checkpoints")

    assert len(episodes) == 4 and list(read_records(run.path)) == episodes
    project.run("report", "out")
    assert f'"{run.path.name}": [' in (project.path / "out/report/report.html").read_text()
    project.launch("seeds=1")
    assert list(read_records(get_single(project.path.glob("out/archive/*/runs/gaze-*")))) == episodes


def test_missing_input_weights_are_rejected_before_any_job(project):
    shutil.rmtree(project.get_run("listener-*").path / "checkpoints")
    assert set(project.get_states().values()) == {"done"}
    assert "--force listener-" in project.launch("seeds=1", expected_status=2)


def test_model_not_trained_on_gaze_is_rejected_as_gaze_listener(project, tmp_path):
    assert "listening=rec" in project.launch("listener=world:base", "--dry-run", expected_status=2)
    untrained_model = shutil.copytree(WORLD_BASE_DIRECTORY, tmp_path / "untrained")
    output = project.launch(f"listener={untrained_model}", "--out", "untrained", expected_status=2)
    assert "on valid gaze tags" in output and "listening=rec" in output
    assert not list(project.path.glob("untrained/runs/*/checkpoints"))
    assert "did not teach it the format" in " ".join(project.compute_results().notes)


def test_standalone_checkpoint_of_trained_listener_is_accepted_as_gaze_listener(project, tmp_path):
    project.launch(
        "listener.epochs=40",
        "listener.lora=null",
        "listener.optimizer.lr=1e-3",
        "speaker=null",
        "evaluation=null",
        "--out",
        "longer",
    )
    weights = shutil.copytree(
        get_single(project.path.glob("longer/runs/*/checkpoints/*")), tmp_path / "weights"
    )
    project.launch(f"listener={weights}", "evaluation=null", "--out", "checked")
    result = json.loads(get_single(project.path.glob("checked/runs/*/result.json")).read_text())
    assert 0.1 < result["listener_tag_probability"] <= 1


def test_force_bypasses_cache_of_deleted_evaluation_and_works_with_debug_command(project):
    shutil.rmtree(project.get_run("eval-base-*").path)
    project.launch("--force", "eval-base")
    # An evaluation logs a metrics row only for outputs that it computed. Cached outputs add no row.
    assert len(project.get_run("eval-base-*").metrics) == 1
    project.run(*prepare_speaker_debug_command(project), "--force", env=NEGATED_REWARD_ENV)
    assert list_archived_runs(project) == ["gaze-length-seed0"] and "Gaze-length" not in project.get_scores()


def test_evaluation_stays_stale_when_its_stale_speaker_is_deleted(project):
    shutil.rmtree(project.get_run(SPEAKER_GLOB).path)
    assert "Gaze-length" in project.get_scores()
    project.launch("--force", "listener", LISTENER_ROUNDING_OVERRIDE, "speaker=null", "evaluation=null")
    assert "Gaze-length" not in project.get_scores()
    assert "descends from earlier weights of listener" in " ".join(project.compute_results().notes)


def test_report_uses_first_output_directory_when_copies_of_run_have_different_weights(project):
    expected = project.compute_results().rows
    shutil.copytree(project.path / "out", project.path / "other")
    project.launch("--force", "Gaze-length", "--out", "other", env=NEGATED_REWARD_ENV)
    results = project.compute_results(project.path / "other")
    assert results.rows == expected and "the same run with other weights" in " ".join(results.notes)

    shutil.rmtree(project.get_run(EVALUATION_GLOB).path)
    assert {row["speaker"] for row in project.compute_results(project.path / "other").rows} == {
        "Human",
        "Base",
    }


def test_retraining_listener_in_copied_project_makes_only_copied_speaker_stale(project, tmp_path):
    def is_speaker_reported(checked_project):
        return any(
            row["speaker"] == "Gaze-length"
            for row in compute_results(ReportSources([checked_project.path / "second"])).rows
        )

    project.launch(f"listener={project.get_run('listener-*').path}", "--out", "second")
    project_copy = project.copy(tmp_path / "copy")
    project_copy.launch("--force", "listener", LISTENER_ROUNDING_OVERRIDE, "speaker=null", "evaluation=null")
    assert is_speaker_reported(project) and not is_speaker_reported(project_copy)

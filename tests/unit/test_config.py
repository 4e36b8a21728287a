"""Loading and validation of job configs, sweeps, overrides and YAML."""

import pytest

from reggaze.config.loader import load_config, parse_overrides, read_raw_config
from reggaze.config.schema import RlConfig, SftConfig
from reggaze.config.sweep import load_sweep
from reggaze.config.yaml_loader import format_yaml, parse_yaml
from reggaze.errors import InputError
from reggaze.launch.planner import plan_sweep
from reggaze.utils.paths import SHIPPED_DIRECTORY


@pytest.mark.parametrize("path", sorted(SHIPPED_DIRECTORY.glob("configs/*.yaml")), ids=lambda path: path.stem)
def test_shipped_config_loads(path):
    kind = read_raw_config(path)["kind"]
    required_overrides = {"sft": [], "rl": ["listener=x"], "eval": ["speaker=x"]}
    assert load_config(path.stem, required_overrides[kind]).kind == kind


@pytest.mark.parametrize("path", sorted(SHIPPED_DIRECTORY.glob("sweeps/*.yaml")), ids=lambda path: path.stem)
def test_shipped_sweep_dry_run_needs_no_data(path, tmp_path):
    plan = plan_sweep(load_sweep(path.stem), tmp_path, dry_run=True)
    assert "rl" in {run.config.kind for run in plan.runs}
    assert not list(tmp_path.iterdir())


def test_defaults_match_paper():
    rl, sft = RlConfig(data="x", listener="x"), SftConfig(data="x")
    assert (rl.steps, rl.batch, rl.kl, rl.entropy, rl.length_penalty) == (1000, 64, 0.02, 0.01, 0)
    assert (rl.lora.rank, rl.lora.alpha, rl.sampling.temperature, rl.sampling.max_tokens) == (8, 16, 0.8, 32)
    assert rl.optimizer.model_dump() == {
        "lr": 1e-5,
        "warmup": 16,
        "schedule": "constant",
        "weight_decay": 0.01,
        "clip": 3,
    }
    assert sft.optimizer.model_dump() == {
        "lr": 1e-5,
        "warmup": 0.03,
        "schedule": "cosine",
        "weight_decay": 0.01,
        "clip": 1,
    }
    assert (sft.epochs, sft.batch, sft.lora) == (4, 8, None)


def test_load_config_accepts_bom_crlf_and_relative_extends_path(tmp_path):
    (tmp_path / "base.yaml").write_text("extends: speaker\noptimizer: {lr: 3e-5, clip: 2}\n")
    (tmp_path / "custom.yaml").write_bytes(b"\xef\xbb\xbfextends: base.yaml\r\noptimizer.clip: 1\r\n")
    config = load_config(str(tmp_path / "custom.yaml"), ["listener=a b #1: c"])
    assert (config.optimizer.lr, config.optimizer.clip, config.listener) == (3e-5, 1, "a b #1: c")


def test_parse_overrides_converts_value_types():
    arguments = ["a=1e-4", "b=[0,1]", "c=null", "d=false", "e=x/y=z"]
    assert parse_overrides(arguments) == {"a": 1e-4, "b": [0, 1], "c": None, "d": False, "e": "x/y=z"}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "expected lines of the form"),
        ("kind: rl\n\tsteps: 3", "line 2: not valid YAML"),
        ("kind: rl\nsteps: 3\nsteps: 4", "line 3: .*'steps' is set twice"),
        ("optimizer.lr: 1\noptimizer: {lr: 2}", "line 2: .*'lr' is set twice"),
        ("kind:\xa0rl\nsteps: 3", "no-break spaces"),
        ("question: {{expression}}", "line 1: .*a key must be a scalar"),
        ("extends: speaker\nlistener: x\nname: 1.10", "name: 1.1 is read as a number"),
        pytest.param("a: " + "[" * 5000, "more than 20 levels", id="brackets"),
        pytest.param("a." * 400 + "a: 1", "more than 20 levels", id="dots"),
        ("a: &a {b: *a}", "more than 20 levels"),
        # Each of the 12 levels repeats the previous one 9 times, so the last expands to 9**12 values.
        pytest.param(
            "a0: &a0 1\n"
            + "".join(f"a{level + 1}: &a{level + 1} [{f'*a{level}, ' * 9}]\n" for level in range(12)),
            "more than 100,000 values",
            id="aliases",
        ),
        ("extends: speaker\nlistener: x\nsampling.max_tokens: 2000", "less than or equal to 1024"),
        ("steps: 3", "needs the setting 'kind'"),
        ("extends: custom.yaml", "extends itself"),
        ("extends: speaker", "'listener' has no value"),
        ("extends: speaker\nlistener: x\nstpes: 3", "unknown setting 'stpes'. Did you mean 'steps'"),
        ("extends: speaker\nlistener: x\nlr: 3", "Did you mean 'optimizer.lr'"),
        ("extends: speaker\nlistener: x\nsteps: 0", "steps: .*greater than or equal to 1"),
        ("extends: speaker\nlistener: x\nsteps: yes", "steps: "),
        ("extends: speaker\nlistener: x\nkl: .nan", "kl: .*finite"),
        ("extends: speaker\nlistener: x\nreward: shaping", "group of settings: reward.name"),
        ("extends: speaker\nlistener: x\nruntime.ranks: 3", "must be a multiple of runtime.ranks"),
    ],
)
def test_load_config_rejects_invalid_config(tmp_path, text, message):
    (tmp_path / "custom.yaml").write_text(text)
    with pytest.raises(InputError, match=message):
        load_config(str(tmp_path / "custom.yaml"))


def test_override_without_section_prefix_applies_to_sections_with_that_setting():
    sweep = load_sweep("demo", ["steps=7", "epochs=2", "runtime.threads=3", "reward.name=shaping", "seeds=4"])
    assert (sweep.speaker["steps"], sweep.listener["epochs"], sweep.seeds) == (7, 2, [4])
    assert {stage["runtime"]["threads"] for stage in (sweep.listener, sweep.speaker, sweep.evaluation)} == {3}
    assert [expanded.speaker["reward"] for expanded, _ in sweep.expand_axes()] == [{"name": "shaping"}]


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("batch=8", "Write listener.batch or speaker.batch"),
        ("seed=1", "seeds="),
        ("seeds=[1,1]", "duplicate seed"),
        ("speaker.stpes=1", "Did you mean 'speaker.steps'"),
        ("axes.kl=[]", "at least 1 item"),
        ("reward.name=[shaping,hit]", "unknown reward 'hit'"),
        (f"axes.steps={list(range(1, 200))}", "the limit is 1000"),
        ("steps", "not of the form KEY=VALUE"),
    ],
)
def test_sweep_rejects_invalid_override(tmp_path, override, message):
    with pytest.raises(InputError, match=message):
        plan_sweep(load_sweep("demo", [override]), tmp_path, dry_run=True)


def test_user_config_shadows_shipped_config(tmp_path, monkeypatch):
    for subdirectory in ("configs", "sweeps"):
        (tmp_path / subdirectory).mkdir()
    (tmp_path / "configs/demo-speaker.yaml").write_text("extends: demo-speaker\nentropy: 0.5")
    (tmp_path / "sweeps/custom.yaml").write_text("speaker: {extends: demo-speaker}")
    assert load_sweep(str(tmp_path / "sweeps/custom.yaml")).speaker["entropy"] == 0.5
    monkeypatch.chdir(tmp_path)
    for name in ("custom", "smoke"):
        assert load_sweep(name).speaker.items() >= {("entropy", 0.5), ("model", "world:base")}


def test_sweep_rejects_override_of_setting_that_an_axis_also_sets(tmp_path):
    path = tmp_path / "custom.yaml"
    path.write_text("speaker: {}\naxes: {reward: [{name: shaping}, {name: before_first_hit, decay: 0.9}]}")
    assert load_sweep(str(path), ["reward.summary=sum"]).speaker == {"reward": {"summary": "sum"}}
    with pytest.raises(InputError, match=r"axis 'reward' also sets speaker\.reward\.name"):
        load_sweep(str(path), ["reward.name=seq_any_hit"])


def test_sweep_keeps_names_as_strings_and_resolves_yaml_aliases(tmp_path):
    (tmp_path / "custom.yaml").write_text(
        "extends: paper\nmodels: {LLaVA-1.5: a/b}\nevaluation.datasets: {Custom v1.0: custom.h5}\n"
        "systems:\n  0.10: &first {kl: 0.1, steps: 1_000, model: LLaVA-1.5}\n  no: {<<: *first, kl: 0}\n"
    )
    sweep = load_sweep(str(tmp_path / "custom.yaml"), ["models.LLaVA-1.5=./c", "seeds=0"])
    runs = plan_sweep(sweep, tmp_path, dry_run=True).runs
    speakers = {run.name: run.config for run in runs if run.config.kind == "rl"}
    assert {name: (config.kl, config.steps, config.model) for name, config in speakers.items()} == {
        "0.10": (0.1, 1000, "./c"),
        "no": (0, 1000, "./c"),
    }
    assert "Custom v1.0" in runs[-1].config.datasets


@pytest.mark.parametrize(
    ("value", "expected"), [("2024", "2024"), ("'1.10'", "1.10"), ("2027-01-06", "2027-01-06")]
)
def test_name_setting_accepts_numeric_and_date_strings(value, expected):
    assert load_config("listener", [f"name={value}"]).name == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        *[("yes", True), ("off", False), ("~", None), ("1_000", 1000), ("1e-5", 1e-5)],
        *[(text, text) for text in ("010", "0o10", "0x10", "2024_01", "12:00:00", "2024-01-31")],
        *[(text, text) for text in ("1:30", "1:30.5", "-1:30", "1:00:00.0")],
        ("1.5", 1.5),
    ],
)
def test_yaml_scalar_types_are_stable(text, expected):
    """Runs are identified by a hash of their config, which would change if a scalar's type changed."""
    actual = parse_yaml(text)
    assert (type(actual), actual) == (type(expected), expected)


def test_format_yaml_uses_block_style_and_keeps_key_order():
    assert format_yaml({"b": {"d": 1, "c": [2]}, "a": None}) == "b:\n  d: 1\n  c:\n  - 2\na: null\n"

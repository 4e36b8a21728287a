"""Property tests of geometry, answer parsers, gaze tags, rewards and HDF5 tables, on seeded random inputs.

A gaze tag is a fixation written as text, such as <x=12.5 y=30.0>.
"""

import math

import numpy as np
import pytest

from reggaze.data.converters.validation import correct_box
from reggaze.errors import InputError
from reggaze.geometry import CANVAS_SIZE, Box, Letterbox, compute_qwen_input_size, sample_point_outside
from reggaze.metrics.grounding import PARSERS, POINT_PARSER, is_correct
from reggaze.rewards import Episode
from reggaze.rewards.registry import BUILTIN_REWARDS, Reward
from reggaze.store import hdf5
from reggaze.store.schemas import TABLE_COLUMNS

TRIAL_COUNT = 300
RANDOM_TEXT_CHARACTERS = list('ab 019.,"<>=[]()xy\n\t\\\u00e9\u0301\u2028\U0001f600')


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def sample_image_size(rng):
    return tuple(int(side) for side in np.exp(rng.uniform(0, math.log(20_000), 2)))


def sample_box(rng, size):
    (left, right), (top, bottom) = (sorted(rng.uniform(0, side, 2).tolist()) for side in size)
    return Box(left, top, right - left, bottom - top)


def sample_point(rng, size):
    return tuple(rng.uniform(0, size).tolist())


def sample_text(rng):
    return "".join(rng.choice(RANDOM_TEXT_CHARACTERS, rng.integers(12)))


def test_letterbox_fits_canvas_and_round_trips_points(rng):
    for _ in range(TRIAL_COUNT):
        letterbox = Letterbox(size := sample_image_size(rng))
        margins = np.subtract(CANVAS_SIZE, letterbox.resized_size)
        assert margins.min() == 0 and min(letterbox.resized_size) >= 1
        percent = letterbox.to_percent(point := sample_point(rng, size))
        assert 0 <= min(percent) <= max(percent) <= 100
        assert letterbox.to_pixels(percent) == pytest.approx(point)


def test_box_distance_and_iou_match_brute_force_on_integer_grid(rng):
    grid = np.stack(np.meshgrid(np.arange(21), np.arange(21)), axis=-1).reshape(-1, 2)
    for _ in range(TRIAL_COUNT):
        first, second = (Box(*rng.integers(0, 11, 4).tolist()) for _ in range(2))
        first_mask, second_mask = (
            ((grid >= box[:2]) & (grid < np.add(box[:2], box[2:]))).all(1) for box in (first, second)
        )
        assert (
            first.iou(second)
            == second.iou(first)
            == pytest.approx((first_mask & second_mask).sum() / max(1, (first_mask | second_mask).sum()))
        )
        points_inside = grid[((grid >= first[:2]) & (grid <= np.add(first[:2], first[2:]))).all(1)]
        point = tuple(rng.integers(-5, 25, 2).tolist())
        expected_distance = np.hypot(*(points_inside - point).T).min()
        assert first.distance(point) == pytest.approx(expected_distance) and first.hit_by(point) == (
            expected_distance == 0
        )


def test_clamped_box_is_inside_image_and_initial_fixation_is_outside_box(rng):
    for _ in range(TRIAL_COUNT):
        size = sample_image_size(rng)
        # The box is sampled in an area 1.8 pixels larger than the image, and then shifted by -0.9. It
        # therefore exceeds each edge of the image by at most 0.9 pixels.
        unclamped = sample_box(rng, np.add(size, 1.8))
        if max(unclamped) < 2:
            # Such a box could be in normalized coordinates, and is rejected.
            continue
        box = correct_box((unclamped.x - 0.9, unclamped.y - 0.9, *unclamped[2:]), size)
        assert min(box) >= 0 and (np.add(box[:2], box[2:]) <= np.add(size, 1e-9)).all()
        assert np.abs(np.subtract(box[2:], unclamped[2:])).max() < 2
        target = sample_box(rng, size)
        initial_fixation = sample_point_outside(target, size, rng)
        assert Box(0, 0, *size).hit_by(initial_fixation) and target.distance(initial_fixation) > 0


def test_parsers_round_trip_answers_and_reject_truncated_ones(rng):
    for _ in range(TRIAL_COUNT // 3):
        size = sample_image_size(rng)
        x, y = (rng.integers(1001, size=2) / 10).tolist()
        point = x * size[0] / 100, y * size[1] / 100
        cases = [("molmo", f'<point x="{x}" y="{y}"', point), ("molmo", f"<x={x} y={y}>", point)]
        for name, template, coordinate_space in [
            ("qwen2.5-vl", '{{"bbox_2d": [{}, {}, {}, {}]', compute_qwen_input_size(size)),
            ("cogvlm", "[[{:03},{:03},{:03},{:03}]", (1000, 1000)),
        ]:
            corners = np.sort(rng.integers(coordinate_space, size=(2, 2)), axis=0)
            (left, top), (right, bottom) = corners * size / coordinate_space
            cases.append((name, template.format(*corners.flat), (left, top, right - left, bottom - top)))
        for name, answer, expected in cases:
            parser = PARSERS[name]
            assert parser.parse(f"Here: {answer}{sample_text(rng)}", size) == pytest.approx(expected)
            assert not any(parser.parse(answer[:end], size) for end in range(len(answer)))


def test_parsers_return_none_point_or_box_for_corrupted_answers(rng):
    answers = ['<point x="12.5" y="30.0">', "[10, 20, 30, 40]", "[[010,020,030,040]]"]
    full_image_box, result_types = Box(0, 0, 640, 480), set()
    for _ in range(TRIAL_COUNT):
        answer, position = rng.choice(answers), rng.integers(20)
        corrupted = answer[:position] + sample_text(rng)[:2] + answer[position + rng.integers(3) :]
        result_types |= {type(parser.parse(corrupted, (640, 480))) for parser in PARSERS.values()}
        point = POINT_PARSER.parse(corrupted, (640, 480))
        assert is_correct(point, full_image_box) == (point is not None)
    assert result_types == {type(None), tuple, Box}


def test_decode_tag_produces_tokens_of_fixation_that_it_returns(rng, tiny_model):
    from transformers import PreTrainedTokenizerFast

    from reggaze.agents.tag_grammar import TagGrammar, format_tag
    from reggaze.models.tokenizer import TextTokenizer

    tokenizer = TextTokenizer(PreTrainedTokenizerFast(tokenizer_file=f"{tiny_model}/tokenizer.json"))
    grammar, fixations = TagGrammar(tokenizer), set()
    for _ in range(TRIAL_COUNT):
        # decode_tag() is a generator. It yields (input ids, allowed next ids), receives the chosen id, and
        # returns the fixation. The tag's last tokens, which the model has not yet read, stay in pending_ids.
        pending_ids, consumed_ids, chosen_id = [], [], None
        tag_decoder = grammar.decode_tag(pending_ids)
        with pytest.raises(StopIteration) as stop_iteration:
            while True:
                input_ids, allowed_ids = tag_decoder.send(chosen_id)
                consumed_ids, chosen_id = consumed_ids + input_ids, int(rng.choice(allowed_ids))
        fixations.add(fixation := stop_iteration.value.value)
        assert consumed_ids + pending_ids == grammar.encode_tag(fixation)
        assert tokenizer.decode(consumed_ids + pending_ids) == format_tag(fixation)
    assert None in fixations and len(fixations) > TRIAL_COUNT / 2


def sample_episode(rng):
    box, token_count = sample_box(rng, (100, 100)), int(rng.integers(1, 9))
    gaze = [None if rng.random() < 0.3 else sample_point(rng, (100, 100)) for _ in range(token_count)]
    return Episode(
        box, ["a"] * token_count, bool(rng.integers(2)), [sample_point_outside(box, (100, 100), rng), *gaze]
    )


def test_stricter_hit_rewards_are_never_larger_and_shaping_sums_to_relative_distance_reduction(rng):
    rewards = {name: Reward(name, {}) for name in BUILTIN_REWARDS}
    unclipped_shaping = Reward("shaping", {"clip": False})
    clipped_shaping = Reward("shaping", {"clip": True})
    for _ in range(TRIAL_COUNT):
        episode = sample_episode(rng)
        token_rewards = {name: reward(episode) for name, reward in rewards.items()}
        # The three rewards are compared from the strictest definition of success to the most lenient.
        assert (
            token_rewards["rec_success"][0]
            <= token_rewards["seq_lp_hit"][0]
            <= token_rewards["seq_any_hit"][0]
        )
        assert (
            max(token_rewards["before_first_hit"])
            == token_rewards["before_first_hit"][0]
            == token_rewards["seq_any_hit"][0]
        )
        initial_distance, *_, final_distance = map(
            episode.box.distance, [episode.gaze[0], *filter(None, episode.gaze)]
        )
        assert sum(unclipped_shaping(episode)) == pytest.approx(1 - final_distance / initial_distance)
        assert clipped_shaping(episode) == np.clip(unclipped_shaping(episode), -1, 1).tolist()
        assert sum(token_rewards["shaping"]) == pytest.approx(1 - min(final_distance / initial_distance, 2))


@pytest.mark.parametrize("name", BUILTIN_REWARDS)
def test_reward_is_invariant_to_scale_and_translation(rng, name):
    reward = Reward(name, {})
    for _ in range(TRIAL_COUNT):
        episode, scale, shift = sample_episode(rng), rng.uniform(0.1, 10), rng.uniform(-50, 50, 2)
        corner, *gaze = (
            point and tuple(scale * np.array(point) + shift) for point in (episode.box[:2], *episode.gaze)
        )
        transformed_box = Box(*corner, *(scale * side for side in episode.box[2:]))
        assert reward(Episode(transformed_box, episode.tokens, episode.ended, gaze)) == pytest.approx(
            reward(episode)
        )


def sample_cell(rng, column):
    if column.ragged:
        return [sample_cell(rng, column._replace(ragged=False)) for _ in range(rng.integers(4))]
    if column.dtype is hdf5.TEXT.dtype:
        return sample_text(rng)
    if column.dtype is np.bool_:
        return bool(rng.integers(2))
    if column.dtype is np.int64:
        return int(rng.integers(-(2**62), 2**62))
    return None if rng.random() < 0.2 else np.exp(rng.normal(0, 30, column.shape)).tolist()


@pytest.mark.parametrize("kind", TABLE_COLUMNS)
def test_table_round_trips(rng, tmp_path, kind):
    for row_count in (0, 1, 2, 40):
        rows = [
            {key: sample_cell(rng, column) for key, column in TABLE_COLUMNS[kind].items()}
            for _ in range(row_count)
        ]
        with hdf5.create_file(tmp_path / "a.h5", kind) as file:
            hdf5.write_table(file, kind, TABLE_COLUMNS[kind], rows)
        with hdf5.open_file(tmp_path / "a.h5", kind) as file:
            assert hdf5.read_table(file[kind]) == rows


def test_open_file_rejects_truncated_file(rng, tmp_path):
    with hdf5.create_file(path := tmp_path / "a.h5", "generated") as file:
        hdf5.write_table(file, "generated", TABLE_COLUMNS["generated"], [{"prompt": "a", "text": "b"}] * 99)
    contents = path.read_bytes()
    for end in [0, len(contents) - 1, *rng.integers(len(contents), size=40)]:
        path.write_bytes(contents[:end])
        with pytest.raises(InputError, match=r"a\.h5 is not a complete HDF5 file"):
            hdf5.open_file(path)

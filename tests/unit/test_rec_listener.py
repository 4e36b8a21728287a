"""Tests of the REC listener and the model judge, on a tiny model that is overfitted to fixed answers."""

import pytest
import torch

from reggaze.agents.gaze_listener import ListenerInput
from reggaze.agents.rec_listener import RecListener
from reggaze.config.schema import DEFAULT_POINT_QUESTION, EvalConfig
from reggaze.data.images import render_listener_image
from reggaze.data.packed_dataset import PackedDataset, PackedImage, make_box_item, write_packed_dataset
from reggaze.evaluation.judges import JudgeQuery, load_judge
from reggaze.geometry import Box
from reggaze.launch.plan import Plan
from reggaze.models.loader import load_backbone, load_merged_backbone
from reggaze.models.runtime.forward import compute_completion_states
from reggaze.rewards import Episode
from reggaze.rewards.builtin import rec_success
from reggaze.store.stage_cache import StageCache
from tests.support.fake_downloads import make_jpeg

# The Qwen judge resizes an image of this size to 168x112, and answers in those pixels. The listener's image
# is scaled to a width of 426 pixels, then padded by 43 pixels on each side to a width of 512.
IMAGE_SIZE = (160, 120)
ANSWER_BY_QUESTION = {
    "Point to a.": "None",
    "Point to a é.": '<point x="50.0" y="25.0" alt="',
    "Point to a é c.": '<points x1="1.0" y1="0.0" x2',
    "Box b": "[84, 56, 168, 112], and",
}


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    path = tmp_path_factory.mktemp("dataset") / "a.h5"
    boxes = [Box(80, 60, 80, 60), Box(70, 20, 20, 20)]
    items = [make_box_item(str(index), "0", box, []) for index, box in enumerate(boxes)]
    write_packed_dataset(path, "boxes", items, [PackedImage("0", IMAGE_SIZE, make_jpeg(0))])
    return PackedDataset(path, "boxes")


@pytest.fixture(scope="module")
def overfitted_model(tiny_models, tmp_path_factory, dataset):
    """The path of a model trained on ANSWER_BY_QUESTION, for the original and the letterboxed image."""
    backbone = load_merged_backbone(tiny_models["qwen"], "fp32")
    backbone.network.requires_grad_(True)
    original_image = dataset.load_image("0")
    pixels = [backbone.preprocess(image) for image in (original_image, render_listener_image(original_image))]
    with torch.no_grad():
        images = backbone.encode(pixels)
    prompts = [backbone.chat(image, question) for image in images for question in ANSWER_BY_QUESTION]
    completion_ids = [
        [*backbone.vocabulary.encode(answer), backbone.vocabulary.eos_token_id]
        for _ in images
        for answer in ANSWER_BY_QUESTION.values()
    ]
    target_ids = torch.tensor([token_id for token_ids in completion_ids for token_id in token_ids])
    optimizer = torch.optim.Adam(backbone.network.parameters(), lr=1e-2)
    for _ in range(400):
        logits = backbone.lm_head(compute_completion_states(backbone, prompts, completion_ids))
        losses = torch.nn.functional.cross_entropy(logits, target_ids, reduction="none")
        if losses.max() < 0.5:
            break
        optimizer.zero_grad()
        losses.mean().backward()
        optimizer.step()
    directory = tmp_path_factory.mktemp("overfitted_model")
    backbone.save(directory)
    return str(directory)


def test_rec_listener_points_after_every_prefix_or_only_after_full_expression(overfitted_model, dataset):
    backbone = load_backbone(overfitted_model)
    (image,) = backbone.encode([backbone.preprocess(render_listener_image(dataset.load_image("0")))])
    embedded_ids = []
    backbone.language_model.embed_tokens.register_forward_hook(
        lambda module, inputs, output: embedded_ids.extend(inputs[0].tolist())
    )
    tokens = [" ", "a", " é", " ", "c", "EOS"]
    prefixes = ["", "a", "a é", "a é", "a é c", "a é c"]
    listener_input = ListenerInput(image, IMAGE_SIZE, tokens, (1, 1), lambda length: prefixes[length - 1])
    point_in_image = pytest.approx((80, 30))
    # The answer x1="1.0" means 1% of 512, or 5.12 pixels. That point is in the left padding.
    point_in_padding = pytest.approx(((5.12 - 43) * 160 / 426, 0))

    listener = RecListener(backbone, DEFAULT_POINT_QUESTION)
    every_prefix_scanpath, full_expression_scanpath = listener.predict_scanpaths(
        [listener_input._replace(every_prefix=True), listener_input._replace(tokens=tokens[:3])]
    )

    assert every_prefix_scanpath == [(1, 1), None, None, *[point_in_image] * 2, *[point_in_padding] * 2]
    # All prefixes share one prefill of the image.
    assert embedded_ids.count(backbone.patch_id) == len(image.features)
    assert full_expression_scanpath == [(1, 1), None, None, point_in_image]
    assert rec_success(Episode(Box(70, 20, 20, 20), tokens[:3], False, full_expression_scanpath)) == [1, 1, 1]
    assert rec_success(Episode(Box(70, 20, 20, 20), tokens, True, every_prefix_scanpath)) == [0] * 6


def run_judge(dataset, expressions, **settings):
    """Return the judge's result for each expression on each item of `dataset`."""
    config = EvalConfig(
        speaker="world:base", datasets={"a": str(dataset.path)}, runtime={"threads": 1}, **settings
    )
    run = Plan(dataset.path.parent).add_run(config)
    run.write()
    stage_cache = StageCache(run.directory, "fp32", get_device_precision=None)
    judge = load_judge(run.config, stage_cache, lambda progress: None)
    return judge("a", dataset, [JudgeQuery(item, text) for text in expressions for item in dataset.items])


def test_judge_answer_is_parsed_in_the_judge_coordinate_space(overfitted_model, dataset):
    box_results = run_judge(dataset, ["b"], judge_model=overfitted_model, judge_question="Box {expression}")
    assert box_results == [(1, "[84, 56, 168, 112]", True), (0, "[84, 56, 168, 112]", True)]
    point_results = run_judge(dataset, ["a é", "a"], judge="molmo", judge_model=overfitted_model)
    outcomes = [(result.success, result.parsed) for result in point_results]
    assert outcomes == [(0, True), (1, True), (0, False), (0, False)]

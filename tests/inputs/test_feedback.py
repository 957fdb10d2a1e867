"""The next step's inputs, for each way in which decoders are exported."""

import numpy as np
import pytest

from opblame.converters.process.tensors import store
from opblame.verifier.graph.structure import Axis, Input
from opblame.verifier.inputs.decoders import Names
from opblame.verifier.inputs.feedback import MisfitError, find_feedback

LOGITS = np.float32([[[9, 0, 0], [0, 1, 5]]])
CACHE, GROWN = np.zeros((1, 3, 2), np.float32), np.ones((1, 5, 2), np.float32)


def feedback_of(arrays, outputs, feed=None, fixed=()):
    """Every axis is dynamic but a cache's last, and those of the `fixed` inputs."""

    def dims(name, array):
        names = ["batch", "past", 2] if "past" in name else ["batch", f"{name}_1", f"{name}_2", f"{name}_3"]
        names[1] = "new" if name.endswith("_ids") else names[1]
        return array.shape if name in fixed else tuple(n if n == 2 else Axis(n) for n in names[: array.ndim])

    inputs = [Input(name, array.dtype, dims(name, array)) for name, array in arrays.items()]
    return find_feedback(inputs, Names({n: n for n in arrays}, {n: n for n in outputs}), feed or {}, {*outputs})


@pytest.fixture
def following(tmp_path):
    def make(arrays, outputs, **options):
        arrays = {name: np.asarray(value) for name, value in arrays.items()}
        made = feedback_of(arrays, outputs, **options).following(arrays, store(tmp_path, outputs))
        assert {name: array.dtype for name, array in made.items()} == {n: a.dtype for n, a in arrays.items()}
        return {name: array.tolist() for name, array in made.items()}

    return make


@pytest.mark.parametrize(
    ("past", "present"),
    [
        ("past_key_values.0.key", "present.0.key"),
        ("past_key_values.0.decoder.value", "present_key_values.0.decoder.value"),
        ("past_0", "present_0"),
        ("past_key_self_0", "present_key_self_0"),
        ("past_key", "present_key"),
        ("past_key_values_0_key", "present.0.key"),
        ("past_key_values", "presents"),
    ],
)
def test_a_present_feeds_its_past(past, present, following):
    arrays = {
        "input_ids": np.int32([[7, 7]]),
        past: CACHE,
        "attention_mask": [[0, 1, 1, 1, 1]],
        "position_ids": [[2, 3]],
        "cache_position": [3, 4],
        "token_type_ids": [[0, 1]],
        "use_cache_branch": [False],
        "encoder_attention_mask": [[1, 0]],
    }
    assert following(arrays, {"logits": LOGITS, present: GROWN}) == {
        "input_ids": [[2]],
        past: GROWN.tolist(),
        "attention_mask": [[0, 1, 1, 1, 1, 1]],
        "position_ids": [[4]],
        "cache_position": [5],
        "token_type_ids": [[1]],
        "use_cache_branch": [True],
        "encoder_attention_mask": [[1, 0]],
    }


def test_the_encoders_tokens_and_mask_stay(following):
    arrays = {"input_ids": [[4, 5, 6]], "attention_mask": [[1, 1, 0]], "decoder_input_ids": [[0, 1]]}
    made = following(arrays, {"logits": LOGITS}, fixed=["input_ids"])
    assert made == arrays | {"decoder_input_ids": [[0, 1, 2]]}


def test_with_no_cache_a_step_takes_all_tokens_or_the_last_that_fit(following):
    arrays = {"input_ids": [[7, 8]], "attention_mask": [[0, 1]], "position_ids": [[0, 1]]}
    longer = {"input_ids": [[7, 8, 2]], "attention_mask": [[0, 1, 1]], "position_ids": [[0, 1, 2]]}
    assert following(arrays, {"logits": LOGITS}) == longer
    assert following(arrays, {"logits": LOGITS}, fixed=arrays) == {name: [row[1:]] for name, (row,) in longer.items()}


def test_the_mask_of_a_static_cache_fills_from_the_left(following):
    arrays = {"input_ids": [[7]], "past": CACHE, "attention_mask": [[1, 0, 0]], "cache_position": [0]}
    made = following(arrays, {"logits": LOGITS[:, -1], "present": CACHE + 1}, fixed=arrays)
    assert (made["input_ids"], made["attention_mask"], made["cache_position"]) == ([[2]], [[1, 1, 0]], [1])


def test_an_additive_mask_goes_on_from_its_last_row(following):
    arrays = {"input_ids": [[7, 7]], "past": CACHE, "attention_mask": np.float32([[[[-9, 0, -9], [-9, 0, 0]]]])}
    assert following(arrays, {"logits": LOGITS, "present": GROWN})["attention_mask"] == [[[[-9, 0, 0, 0]]]]


def test_logits_fed_to_integers_are_the_greedy_token(following):
    arrays = {"text": [[7, 7]], "memory": CACHE}
    made = following(arrays, {"scores": LOGITS, "later": GROWN}, feed={"scores": "text", "1": "memory"})
    assert made == {"text": [[2]], "memory": GROWN.tolist()}


def test_integers_are_no_state_of_floats(following):
    with pytest.raises(MisfitError, match=r"the output n is int64\[1\], and the input is h: float32"):
        following({"h": np.float32([1])}, {"n": np.array([1])}, feed={"n": "h"})


def test_a_series_past_is_no_cache():
    assert feedback_of({"past_values": CACHE}, ["prediction_outputs", "loc"]) is None


def test_padding_takes_no_position_in_a_first_step():
    given = {"input_ids": np.array([[0, 5, 6]]), "attention_mask": np.array([[0, 1, 1]])}
    others = {"past": CACHE, "position_ids": np.zeros((1, 1), np.int32), "cache_position": np.array([9])}
    made = feedback_of(given | others, ["logits", "present"]).decoder.completed(given)
    assert made["past"].shape == (1, 0, 2)
    assert [made[name].tolist() for name in ("position_ids", "cache_position")] == [[[0, 0, 1]], [0, 1, 2]]

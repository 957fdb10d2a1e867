"""Decoders and models with state, run for several steps."""

import json

import numpy as np
import onnxruntime
import pytest

from opblame import InputError
from opblame.cli import main
from tests.models import normal, parse, save
from tests.verifier.checks import blamed, verify

WEIGHTS = {
    "words": normal(11, 4),
    "places": normal(32, 4, seed=1),
    "head": normal(4, 11, seed=2),
    "one": np.array([1]),
    "far": np.float32(-1e4),
}
PROMPT = np.array([[3, 1, 4], [1, 5, 9]])


def decoder(cached="cached", head=WEIGHTS["head"]):
    """Nothing but an empty tensor reaches the node `cached` in a first step."""
    text = f"""g (int64[batch, new] input_ids, float[batch, past, 4] "past_key_values.0.key",
                  int64[batch, "past + new"] attention_mask, int64[batch, new] position_ids)
        => (float[batch, new, 11] logits, float[batch, total, 4] "present.0.key") {{
        word = Gather(words, input_ids)
        place = Gather(places, position_ids)
        x = Add(word, place)
        {cached} = Sin("past_key_values.0.key")
        "present.0.key" = Concat<axis = 1>({cached}, x)
        keys = Transpose<perm = [0, 2, 1]>("present.0.key")
        scores = MatMul(x, keys)
        keeps = Cast<to = 9>(attention_mask)
        rows = Unsqueeze(keeps, one)
        masked = Where(rows, scores, far)
        weights = Softmax(masked)
        mixed = MatMul(weights, "present.0.key")
        logits = MatMul(mixed, head)
    }}"""
    return parse(text, **WEIGHTS | {"head": head})


def generate(model, steps):
    """The last logits of each step, as a user's own loop has them."""
    session = onnxruntime.InferenceSession(model.SerializeToString())
    ids, cache, found = PROMPT, np.zeros((2, 0, 4), np.float32), []
    for _ in range(steps):
        total = cache.shape[1] + ids.shape[1]
        feeds = {
            "input_ids": ids,
            "past_key_values.0.key": cache,
            "attention_mask": np.ones((2, total), np.int64),
            "position_ids": np.tile(np.arange(cache.shape[1], total), (2, 1)),
        }
        logits, cache = session.run(None, feeds)
        found.append(logits[:, -1])
        ids = logits[:, -1:].argmax(-1)
    return np.array(found)


def shapes(report, name):
    return [sample.tensors[name].partition("[")[2][:-1] for sample in report.samples if sample.origin != "probe"]


def test_later_steps_settle_what_an_empty_cache_leaves_open():
    first = verify(decoder(), {"input_ids": PROMPT})
    assert first.verdict == "incomplete"
    assert "--steps" in first.notes[-1]
    assert "holds no cache" in first.notes[0]
    report = verify(decoder(), {"input_ids": PROMPT}, steps=4)
    assert (report.verdict, report.findings) == ("pass", [])
    assert shapes(report, "past_key_values.0.key") == ["2,0,4", "2,3,4", "2,4,4", "2,5,4"]
    assert shapes(report, "attention_mask") == ["2,3", "2,4", "2,5", "2,6"]
    assert [(each.target, each.steps, each.divergence) for each in report.generations] == [("onnxruntime", 4, None)]


def test_with_no_inputs_a_decoder_starts_empty_and_goes_on():
    report = verify(decoder("wrong"), target="planted")
    assert shapes(report, "past_key_values.0.key")[:3] == ["2,0,4", "2,7,4", "2,8,4"]
    assert [(each.nodes, each.sample) for each in report.findings] == [(["wrong"], "generated prompt, step 2")]


@pytest.mark.parametrize("options", [{}, {"precision": "fp16"}])
def test_the_step_at_which_a_converted_file_gives_another_token(options):
    faulty = decoder()
    next(node for node in faulty.graph.node if node.name == "cached").op_type = "Cos"
    right, wrong = generate(decoder(), 6), generate(faulty, 6)
    step, row = np.argwhere(right.argmax(-1) != wrong.argmax(-1))[0]
    second, best = np.sort(right[step, row])[-2:]
    assert step > 0

    report = verify(decoder(), {"input_ids": PROMPT}, converted=faulty, steps=6, **options)
    assert blamed(report) == [["cached"]]
    assert [each.target for each in report.generations] == ["onnx", "onnxruntime"]
    for generation in report.generations:
        assert generation.divergence.model_dump() == {
            "step": step + 1,
            "row": row,
            "expected": right[step, row].argmax(),
            "actual": wrong[step, row].argmax(),
            "margin": pytest.approx(best - second, rel=1e-3),
        }
    assert f"another token at step {step + 1}" in report.targets[0].notes[-1]


def test_a_target_generates_on_its_own_cache():
    """Its logits are right on the reference's cache at every step, so only its own can lead it astray."""
    text = """g (int64[1, 1] input_ids, float[1, 3] past) => (float[1, 3] logits, float[1, 3] present) {
        logits = Mul(past, past)
        wrong = Mul(past, same)
        present = Identity(wrong)
    }"""
    model = parse(text, same=np.float32(1))
    report = verify(model, {"input_ids": [[0]], "past": [[-0.9, 0.5, 0.0]]}, "planted", steps=3)
    found = report.generations[0].divergence
    assert blamed(report) == [["wrong"]]
    assert (found.step, found.expected, found.actual, found.margin) == (2, 0, 1, pytest.approx(0.81 - 0.25))


def test_a_target_that_can_not_go_on_says_so():
    report = verify(decoder("raises"), {"input_ids": PROMPT}, "planted", steps=2)
    assert "the kernel of Sin failed" in report.generations[0].stopped


def merged(cached):
    """As optimum writes an encoder-decoder's: on the cached branch, the encoder's present is an empty constant."""
    text = f"""g (int64[batch, new] input_ids, float[batch, frames, 4] encoder_hidden_states,
                  float[batch, past, 4] "past_key_values.0.decoder.key",
                  float[batch, frames, 4] "past_key_values.0.encoder.key", bool[1] use_cache_branch)
        => (float[?, ?, 11] logits, float[?, ?, 4] "present.0.decoder.key", float[?, ?, 4] "present.0.encoder.key") {{
        x = Gather(words, input_ids)
        [switch] context, "present.0.decoder.key", "present.0.encoder.key" = If(use_cache_branch) <
            then_branch = later () => (float[?, ?, 4] a, float[?, ?, 4] b, float[?, ?, 4] c) {{
                [{cached}] heard = Sin("past_key_values.0.encoder.key")
                a = ReduceSum(heard, one)
                b = Concat<axis = 1>("past_key_values.0.decoder.key", x)
                c = Constant<value = float[0, 1, 4] {{}}>()
            }},
            else_branch = first () => (float[?, ?, 4] d, float[?, ?, 4] e, float[?, ?, 4] f) {{
                f = Tanh(encoder_hidden_states)
                d = ReduceSum(f, one)
                e = Identity(x)
            }}>
        mixed = Add(x, context)
        logits = MatMul(mixed, head)
    }}"""
    return parse(text, **{name: WEIGHTS[name] for name in ("words", "head", "one")})


def test_a_merged_decoder_takes_both_branches_and_keeps_the_encoders_cache():
    given = {"input_ids": PROMPT, "encoder_hidden_states": normal(2, 5, 4)}
    report = verify(merged("cached"), given, steps=3)
    assert (report.verdict, report.findings) == ("pass", [])
    assert shapes(report, "past_key_values.0.decoder.key") == ["2,0,4", "2,3,4", "2,4,4"]
    assert shapes(report, "past_key_values.0.encoder.key") == ["2,5,4"] * 3
    (finding,) = verify(merged("wrong"), given, "planted", steps=3).findings
    assert (finding.severity, finding.paths) == ("error", ["switch/then_branch/wrong"])


def test_a_model_that_needs_a_cache_starts_with_one():
    text = """g (int64[1, 1] input_ids, float[1, past, 4] past) => (float[1, 1, 11] logits, float[1, ?, 4] present) {
        x = Gather(words, input_ids)
        present = Concat<axis = 1>(past, x)
        first = Gather<axis = 1>(past, zero)
        logits = MatMul(first, head)
    }"""
    report = verify(parse(text, words=WEIGHTS["words"], head=WEIGHTS["head"], zero=[0]))
    assert (report.verdict, shapes(report, "past")[:3]) == ("pass", ["1,7,4", "1,8,4", "1,9,4"])


def test_a_part_of_a_cache_is_refused():
    given = {"input_ids": PROMPT, "past_key_values.0.key": normal(2, 3, 4)}
    with pytest.raises(InputError, match="no value for attention_mask, position_ids"):
        verify(decoder(), given)


def test_a_step_past_the_last_position_is_no_pass():
    report = verify(decoder(), {"input_ids": np.ones((1, 31), np.int64)}, steps=4)
    assert report.verdict == "incomplete"
    assert report.samples[2].rejected


def stream(state="state", **defaults):
    """From a state of zeros, no fault in the node that reads it shows."""
    text = f"""g (float[1, 4] x, float[1, 4] h) => (float[1, 2] y, float[1, 4] h_out) {{
        [state] kept = Mul(h, {state})
        sum = Add(x, kept)
        h_out = Tanh(sum)
        y = MatMul(h_out, w)
    }}"""
    return parse(text, w=normal(4, 2), **{state: np.float32(0.5 if state == "state" else 0.7)}, **defaults)


START = {"x": normal(1, 4), "h": np.zeros((1, 4), np.float32)}


def test_feed_carries_a_state(tmp_path, capsys):
    assert verify(stream(), START, converted=stream("other")).verdict == "pass"
    np.savez(tmp_path / "start.npz", **START)
    files = [save(tmp_path, "a.onnx", stream()), "--converted", save(tmp_path, "b.onnx", stream("other"))]
    flags = ["--inputs", tmp_path / "start.npz", "--target", "onnxruntime", "--json", tmp_path / "report.json"]
    assert main(["verify", *map(str, files + flags), "--steps", "2", "--feed", "h_out=h"]) == 1
    (finding,) = json.loads((tmp_path / "report.json").read_text())["findings"]
    assert (finding["nodes"], finding["sample"]) == (["state"], "start.npz, step 2")


def test_a_state_may_start_from_its_default():
    report = verify(stream(h=START["h"]), {"x": START["x"]}, feed={"h_out": "h"})
    assert (report.verdict, shapes(report, "h")) == ("pass", ["1,4"] * 3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"steps": 2}, "--feed OUTPUT=INPUT. It gives y, h_out and takes x, h"),
        ({"steps": 0}, "greater than or equal to 1"),
        ({"feed": {"hout": "h"}}, "no output named 'hout'. It gives y, h_out"),
        ({"feed": {"h_out": "g"}}, "no input named 'g'"),
        ({"feed": {"h_out": "h", "y": "h"}}, "names the input h twice"),
        ({"feed": ["h_out"]}, "Write it as OUTPUT=INPUT"),
        ({"feed": ["y=h"]}, r"h would get the shape \[1,2\], but axis 1 must be 4"),
    ],
)
def test_steps_that_can_not_be_made_are_refused(options, message):
    with pytest.raises(InputError, match=message):
        verify(stream(), START, **options)


def test_a_program_is_stepped_by_the_order_of_its_outputs():
    torch = pytest.importorskip("torch")

    class Decoder(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.words, self.head = torch.nn.Embedding(11, 4), torch.nn.Linear(4, 11)

        def forward(self, input_ids, past_key_values):
            x = self.words(input_ids)
            keys, values = (torch.cat([past, x], 1) for past in past_key_values)
            return self.head((x @ keys.mT).softmax(-1) @ values), keys, values

    past, new = torch.export.Dim("past"), torch.export.Dim("new")
    example = (torch.tensor(PROMPT), (torch.randn(2, 5, 4), torch.randn(2, 5, 4)))
    program = torch.export.export(Decoder().eval(), example, dynamic_shapes=({1: new}, ({1: past}, {1: past})))
    report = verify(program)
    assert report.verdict == "pass"
    assert shapes(report, "past_key_values_0")[:3] == ["2,0,4", "2,3,4", "2,4,4"]
    assert [(each.target, each.steps) for each in report.generations] == [("onnx", 3), ("onnxruntime", 3)]


def test_a_feed_names_a_programs_output_by_its_key():
    torch = pytest.importorskip("torch")

    class Stream(torch.nn.Module):
        def forward(self, x, state):
            return {"y": torch.tanh(x + state), "carried": state * 0.5 + x}

    report = verify(Stream(), (torch.randn(3), torch.zeros(3)), feed={"carried": "state"})
    assert report.verdict == "pass"
    assert shapes(report, "state")[:3] == ["3"] * 3


def test_a_copy_that_can_not_take_one_token_does_not_pass_its_steps():
    fixed = decoder()
    for value in fixed.graph.input:
        if value.name in ("input_ids", "position_ids"):
            value.type.tensor_type.shape.dim[1].dim_value = PROMPT.shape[1]
    report = verify(decoder(), {"input_ids": PROMPT}, converted=fixed, steps=3)
    assert report.verdict == "incomplete"
    assert "step 2: input_ids would get the shape [2,1]" in report.targets[0].not_checked[0]

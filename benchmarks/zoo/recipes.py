"""Each recipe writes one model and returns its samples. This runs in the zoo's venv, which has no opblame."""

import json
import shutil
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
from huggingface_hub import hf_hub_download

Sample = dict[str, Any]
SENTENCES = ["A converter gets one op wrong, and says nothing.", "The report names it."]
PHONEMES = "həlˈoʊ wˈɜːld."  # noqa: RUF001
PIPER = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
PIPER_RATE, WHISPER_RATE = 22050, 16000


def minilm(file: Path) -> list[Sample]:
    from transformers import AutoTokenizer

    shutil.copy(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"), file)
    tokenizer: Any = AutoTokenizer
    return [dict(tokenizer.from_pretrained("Xenova/all-MiniLM-L6-v2")(SENTENCES, padding=True, return_tensors="np"))]


def piper(file: Path) -> list[Sample]:
    """With its noise turned off, so that the audio has one right answer, and then as the voice's settings have it.

    Only durations with far more noise reach the tails of its splines, which a third sample does.
    """
    shutil.copy(hf_hub_download("rhasspy/piper-voices", PIPER), file)
    voice = json.loads(Path(hf_hub_download("rhasspy/piper-voices", f"{PIPER}.json")).read_text())
    ids = [voice["phoneme_id_map"][each][0] for each in "_".join(f"^{PHONEMES}$")]
    usual = [voice["inference"][name] for name in ("noise_scale", "length_scale", "noise_w")]
    text = {"input": np.array([ids]), "input_lengths": np.array([len(ids)])}
    return [text | {"scales": np.array(scales, np.float32)} for scales in ([0, 1, 0], usual, [0, 1e-20, 6])]


def kokoro(file: Path) -> list[Sample]:
    """The style is seeded noise of the size of a voice's."""
    repository = "onnx-community/Kokoro-82M-v1.0-ONNX"
    shutil.copy(hf_hub_download(repository, "onnx/model.onnx"), file)
    vocabulary = json.loads(Path(hf_hub_download(repository, "tokenizer.json")).read_text())["model"]["vocab"]
    ids = np.array([[0, *(vocabulary[each] for each in PHONEMES.split()[0]), 0]])
    style = np.random.default_rng(0).standard_normal((1, 256), np.float32) / 10
    return [{"input_ids": ids, "style": style, "speed": np.array([1.5], np.float32)}]


def whisper_decoder(file: Path) -> list[Sample]:
    """It hears Piper. The encoder's frames are cut to the two seconds that hold speech."""
    from scipy.signal import resample_poly
    from transformers import WhisperProcessor

    said = _run(file.with_name("piper.onnx"), dict(np.load(file.with_name("piper.0.npz"))))["output"].reshape(-1)
    processor: Any = WhisperProcessor.from_pretrained("openai/whisper-tiny")
    heard = processor(resample_poly(said, WHISPER_RATE, PIPER_RATE), sampling_rate=WHISPER_RATE, return_tensors="np")
    with tempfile.TemporaryDirectory() as scratch:
        _by_optimum("openai/whisper-tiny", scratch, "automatic-speech-recognition-with-past")
        frames = _run(Path(scratch, "encoder_model.onnx"), dict(heard))["last_hidden_state"][:, :100]
        shutil.move(Path(scratch, "decoder_model_merged.onnx"), file)
    prompt = ["<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>"]
    ids = np.array([processor.tokenizer.convert_tokens_to_ids(prompt)])
    return _two_steps(file, ids, {"encoder_hidden_states": frames})


def distilgpt2(file: Path) -> list[Sample]:
    return _causal_model("distilbert/distilgpt2", file)


def llama(file: Path) -> list[Sample]:
    return _causal_model("HuggingFaceTB/SmolLM2-135M-Instruct", file)


def dinov2(file: Path) -> list[Sample]:
    import torch
    from transformers import AutoModel

    model = AutoModel.from_pretrained("facebook/dinov2-small").eval()
    photos = [_photo("flower.jpg", 56, 84), _photo("china.jpg", 70, 42)]
    axes = {"pixel_values": {0: "batch", 2: "height", 3: "width"}}
    names: Any = {"input_names": ["pixel_values"], "output_names": ["last_hidden_state", "pooler_output"]}
    torch.onnx.export(model, (torch.from_numpy(photos[0]),), file, dynamic_axes=axes, dynamo=False, **names)
    return [{"pixel_values": photo} for photo in photos]


def detector(file: Path) -> list[Sample]:
    from benchmarks.zoo.detector import export

    photo = _photo("flower.jpg", 128, 160)
    export(photo, file)
    return [{"image": photo}]


def sklearn_wine(file: Path) -> list[Sample]:
    """As skl2onnx writes it by default: labels that are strings, and probabilities in a sequence of maps."""
    from skl2onnx import to_onnx
    from sklearn import datasets, decomposition, ensemble, impute, linear_model, neural_network, pipeline, preprocessing

    wine = datasets.load_wine()
    rows = wine.data.astype(np.float32)
    voters = [
        ("forest", ensemble.RandomForestClassifier(10, max_depth=4, random_state=0)),
        ("linear", linear_model.LogisticRegression()),
        ("network", neural_network.MLPClassifier((8, 8), max_iter=2000, random_state=0)),
    ]
    model = pipeline.make_pipeline(
        impute.SimpleImputer(),
        preprocessing.StandardScaler(),
        decomposition.PCA(8),
        ensemble.VotingClassifier(voters, voting="soft", flatten_transform=False),
    )
    onnx.save(to_onnx(model.fit(rows, wine.target_names[wine.target]), rows[:1]), file)
    some = rows[::12].copy()
    some[1, 2] = np.nan
    return [{"X": some}]


def _by_optimum(repository: str, folder: str, task: str) -> None:
    from optimum.exporters.onnx import main_export

    main_export(repository, folder, task, do_validation=False)


def _causal_model(repository: str, file: Path) -> list[Sample]:
    from transformers import AutoTokenizer

    with tempfile.TemporaryDirectory() as scratch:
        _by_optimum(repository, scratch, "text-generation-with-past")
        onnx.save(onnx.load(Path(scratch, "model.onnx")), file)
    tokenizer: Any = AutoTokenizer
    return _two_steps(file, tokenizer.from_pretrained(repository)(SENTENCES[1], return_tensors="np").input_ids, {})


def _two_steps(file: Path, ids: Any, fixed: Sample) -> list[Sample]:
    """The prompt on an empty cache, and then the best token on the cache that the prompt leaves."""
    session = onnxruntime.InferenceSession(file)
    shapes = {value.name: value.shape for value in session.get_inputs()}
    cache = {
        name: np.zeros((1, shape[1], 0, shape[3]), np.float32)
        for name, shape in shapes.items()
        if name.startswith("past_key_values")
    }
    samples: list[Sample] = []
    seen = 0
    for _ in range(2):
        positions = np.arange(seen, seen + ids.shape[1])
        known = {
            "input_ids": ids,
            "attention_mask": np.ones((1, positions[-1] + 1), np.int64),
            "position_ids": positions[None],
            "cache_position": positions,
            "use_cache_branch": np.array([seen > 0]),
        }
        samples.append({name: (known | cache | fixed)[name] for name in shapes})
        made = dict(zip((value.name for value in session.get_outputs()), session.run(None, samples[-1]), strict=True))
        cache = {name: made[name.replace("past_key_values", "present")] for name in cache}
        ids, seen = made["logits"][:, -1:].argmax(-1), positions[-1] + 1
    return samples


def _run(file: Path, sample: Sample) -> Sample:
    session = onnxruntime.InferenceSession(file)
    return dict(zip((value.name for value in session.get_outputs()), session.run(None, sample), strict=True))


def _photo(name: str, height: int, width: int) -> Any:
    """One of scikit-learn's two, normalised as for ImageNet."""
    from PIL import Image
    from sklearn.datasets import load_sample_image

    pixels = np.asarray(Image.fromarray(load_sample_image(name)).resize((width, height))) / 255
    normal = (pixels - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    return np.ascontiguousarray(normal.transpose(2, 0, 1)[None], np.float32)


if __name__ == "__main__":
    recipe, path = sys.argv[1], Path(sys.argv[2])
    for number, sample in enumerate(globals()[recipe](path)):
        np.savez(path.with_name(f"{recipe}.{number}.npz"), **sample)

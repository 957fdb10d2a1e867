import io
import os
import random
import subprocess
import sys

import ml_dtypes
import numpy as np
import onnx
import pytest
import safetensors.numpy

from opblame.verifier.graph.structure import Axis, Input
from opblame.verifier.inputs import read_inputs
from opblame.verifier.schema.errors import InputError

INPUTS = [
    Input("input_ids", np.dtype(np.int64), (Axis("batch"), 3)),
    Input("attention_mask", np.dtype(np.float32), (Axis("batch"), 3)),
]
IDS, MASK = np.arange(6).reshape(2, 3), np.linspace(0, 1, 6, dtype=np.float32).reshape(2, 3)
GOOD = {"input_ids": IDS, "attention_mask": MASK}
TAKES = r"The model takes input_ids: int64\[batch,3\], attention_mask: float32\[batch,3\]\.$"


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


def check(*sources, count=1):
    notes = []
    samples = read_inputs(sources, INPUTS, notes)
    assert len(samples) == count
    for sample in samples:
        assert list(sample.arrays) == list(GOOD) and sample.origin == "given"
        for name, array in sample.arrays.items():
            np.testing.assert_array_equal(array, GOOD[name], strict=True)
            assert array.flags.c_contiguous
    return notes


def npy(folder, name, array):
    np.save(folder / name, array)
    return folder / f"{name}.npy"


def data_set(folder, names=("", "")):
    folder.mkdir()
    for number, (name, array) in enumerate(zip(names, GOOD.values(), strict=True)):
        onnx.save_tensor(onnx.numpy_helper.from_array(array, name), folder / f"input_{number}.pb")
    onnx.save_tensor(onnx.numpy_helper.from_array(IDS), folder / "output_0.pb")
    return folder


def polygraphy_text(sets):
    return pytest.importorskip("polygraphy.json").to_json(sets)


WRITERS = {
    "npz": lambda file: np.savez(file, attention_mask=MASK, input_ids=IDS),
    "compressed, in order": lambda file: np.savez_compressed(file, IDS, MASK),
    "partly named": lambda file: np.savez(file, IDS, attention_mask=MASK),
    "big-endian, Fortran": lambda file: np.savez(file, np.asfortranarray(IDS), MASK.astype(">f4")),
    "safetensors": lambda file: file.write(safetensors.numpy.save(GOOD)),
    "polygraphy": lambda file: file.write(polygraphy_text([GOOD]).encode()),
    "from Notepad": lambda file: file.write(polygraphy_text([GOOD]).replace("\n", "\r\n").encode("utf-8-sig")),
    "from PowerShell": lambda file: file.write(polygraphy_text([GOOD]).encode("utf-16")),
    "torch": lambda file: (t := pytest.importorskip("torch")).save((t.tensor(IDS), t.tensor(MASK)), file),
}


@pytest.mark.parametrize("writer", WRITERS)
def test_a_file_is_read_whatever_its_suffix(writer, tmp_path):
    with (tmp_path / "upload").open("wb") as file:
        WRITERS[writer](file)
    assert check(tmp_path / "upload") == []


@pytest.mark.parametrize("writer", WRITERS)
def test_damage_gets_a_message(writer, tmp_path):
    WRITERS[writer](stream := io.BytesIO())
    whole, chance, path = stream.getvalue(), random.Random(0), tmp_path / "upload"
    for end in range(0, len(whole) - 4, 23):
        path.write_bytes(whole[:end])
        with pytest.raises(InputError, match="upload"):
            read_inputs([path], INPUTS, [])
    for _ in range(60):
        (changed := bytearray(whole))[chance.randrange(len(whole))] = chance.randrange(256)
        path.write_bytes(changed)
        try:
            assert len(read_inputs([path], INPUTS, [])) == 1
        except InputError as error:
            assert "upload" in str(error)


def test_arrays_in_memory(torch):
    tensors = {"input_ids": torch.tensor(IDS), "attention_mask": torch.tensor(MASK, requires_grad=True)}
    assert check(GOOD, (IDS, MASK), tensors, [GOOD, GOOD], [IDS.tolist(), MASK], count=6) == []


def test_files_that_each_hold_a_part_are_combined(tmp_path):
    assert check(npy(tmp_path, "attention_mask", MASK), npy(tmp_path, "input_ids", IDS)) == []
    assert check(npy(tmp_path, "input_1", MASK), npy(tmp_path, "input_0", IDS)) == []
    assert check(npy(tmp_path, "mask", MASK), npy(tmp_path, "ids", IDS)) == [
        "Took ids.npy as input_ids, mask.npy as attention_mask."
    ]
    check(*[npy(tmp_path, "b", IDS), npy(tmp_path, "a", MASK)] * 2, GOOD, count=3)


def test_onnx_test_data(tmp_path):
    check(data_set(tmp_path / "test_data_set_10"))
    check(*sorted(data_set(tmp_path / "test_data_set_2", list(GOOD)).glob("input_*"), reverse=True))
    assert [sample.name for sample in read_inputs([tmp_path], INPUTS, [])] == ["test_data_set_2", "test_data_set_10"]


def test_polygraphy_iterations_and_tensors(torch, tmp_path):
    (tmp_path / "0.json").write_text(polygraphy_text([GOOD, {name: torch.tensor(a) for name, a in GOOD.items()}]))
    check(tmp_path, count=2)


@pytest.mark.parametrize("dtype", ["bool", "uint16", "int32", "float16", "bfloat16", "float8_e4m3fn", "float64"])
def test_torch_views_and_types(dtype, torch, tmp_path):
    tensor = torch.arange(24).reshape(4, 6).to(getattr(torch, dtype)).T[1::2, 1:]
    torch.save({"x": tensor}, tmp_path / "x.pt")
    for source in (tmp_path / "x.pt", [tensor]):
        (sample,) = read_inputs([source], [Input("x", np.dtype(dtype), (3, 3))], notes := [])
        assert sample.arrays["x"].astype(float).tolist() == tensor.double().tolist() and not notes


def test_torch_is_not_imported(torch, tmp_path):
    torch.save(torch.nn.Parameter(torch.ones(2)), tmp_path / "x.pt")
    script = """import sys, pathlib; from opblame.verifier.inputs.files import read_path
print(*read_path(pathlib.Path(sys.argv[1]), []), "torch" in sys.modules)"""
    printed = subprocess.run([sys.executable, "-c", script, tmp_path / "x.pt"], capture_output=True, text=True).stdout
    assert printed == "('x.pt', array([1., 1.], dtype=float32)) False\n"


def test_code_in_a_file_is_not_run(torch, tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save([MakesFolder()], tmp_path / "new.pt")
    torch.save([MakesFolder()], tmp_path / "old.pt", _use_new_zipfile_serialization=False)
    np.savez(tmp_path / "objects.npz", input_ids=np.array([MakesFolder()]))
    for name in ("new.pt", "old.pt", "objects.npz"):
        with pytest.raises(InputError, match="could run code"):
            read_inputs([tmp_path / name], INPUTS, [])
    assert not (tmp_path / "ran").exists()


def test_declared_sizes_are_checked_before_allocating(torch, tmp_path):
    with (tmp_path / "x.npy").open("wb") as file:
        np.lib.format.write_array_header_1_0(file, {"descr": "<f4", "fortran_order": False, "shape": (10**12,)})
    torch.save(torch.ones(1).expand(10**12), tmp_path / "x.pt")
    onnx.save_tensor(onnx.TensorProto(dims=[10**12], data_type=1), tmp_path / "x.pb")
    for path in tmp_path.iterdir():
        with pytest.raises(InputError, match="the limit is"):
            read_inputs([path], INPUTS, [])


def test_conventional_casts_leave_a_note():
    assert check([IDS.astype(np.int32), MASK.astype(np.float64)]) == [
        "given inputs: input_ids was cast from int32 to int64.",
        "given inputs: attention_mask was cast from float64 to float32.",
    ]


@pytest.mark.parametrize("array", [np.array([1.5, 3], ml_dtypes.bfloat16), np.array(["a", "naïve"]), np.array(3)])
def test_scalars_strings_and_types_that_numpy_lacks(array, tmp_path):
    dtype = np.dtype(object) if array.dtype.kind == "U" else array.dtype
    (sample,) = read_inputs([npy(tmp_path, "x", array)], [Input("x", dtype, array.shape)], [])
    np.testing.assert_array_equal(sample.arrays["x"], array.astype(dtype), strict=True)


@pytest.mark.parametrize(
    ("sources", "problem"),
    [
        ([{"ids": IDS, "attention_mask": MASK}], "no input named 'ids'"),
        ([GOOD | {"extra": IDS}], "no input named 'extra'"),
        ([{"input_ids": IDS}], "no value for attention_mask"),
        ([{"input_ids": IDS}, GOOD], "no value for attention_mask"),
        ([{}], "holds no arrays"),
        ([[IDS, MASK, MASK]], "holds 3 arrays"),
        ([[IDS[0], MASK]], r"input_ids has the shape \[3\], but its rank must be 2"),
        ([[IDS.T, MASK]], "axis 1 must be 3"),
        ([[MASK, IDS]], "input_ids is float32, not int64"),
        ([[IDS, MASK.astype(float) * 1e300]], "do not fit float32"),
        ([[np.full((2, 3), 2**63, np.uint64), MASK]], "do not fit int64"),
    ],
)
def test_a_mismatch_shows_what_the_model_takes(sources, problem):
    with pytest.raises(InputError, match=f"{problem}.*{TAKES}"):
        read_inputs(sources, INPUTS, [])


@pytest.mark.parametrize(
    ("content", "problem"),
    [
        (None, "does not exist"),
        (b"", "is empty"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (b"1,2,3\n", "not a file of tensors"),
        (b"[{]", "not valid JSON"),
    ],
)
def test_what_is_no_file_of_arrays(content, problem, tmp_path):
    if content is not None:
        (tmp_path / "inputs.npz").write_bytes(content)
    with pytest.raises(InputError, match=problem):
        read_inputs([tmp_path / "inputs.npz"], INPUTS, [])


@pytest.mark.parametrize(
    "names",
    [
        "attention_mask_2 input_ids_2",
        "input_ids_1 input_ids_2 attention_mask_1 attention_mask_2",
        "mask_a mask_b ids_b ids_a",
        "attentionMask inputIds",
        "val_attn_mask val_ids",
        "a/attention_mask b/attention_mask a/input_ids b/input_ids",
    ],
)
def test_files_are_paired_by_their_names(names, tmp_path):
    for folder in "ab":
        (tmp_path / folder).mkdir()
    files = [npy(tmp_path, name, MASK if "mask" in name.lower() else IDS) for name in names.split()]
    check(*files, count=len(files) // 2)


@pytest.mark.parametrize(
    "names",
    [
        "attention_mask attention_mask_2",
        "attention_mask_2 attention_mask",
        "input_ids attention_mask attention_mask_2",
        "token_type_ids attention_mask",
        "input_ids position_ids",
    ],
)
def test_a_file_named_for_one_input_never_feeds_another(names, tmp_path):
    alike = [Input(each.name, IDS.dtype, each.dims) for each in INPUTS]
    with pytest.raises(InputError, match="The model takes"):
        read_inputs([npy(tmp_path, name, IDS) for name in names.split()], alike, [])


def test_files_of_one_base_name_are_told_apart(tmp_path):
    for folder in "ab":
        (tmp_path / folder).mkdir()
        np.savez(tmp_path / folder / "inputs.npz", **GOOD)
    files = [tmp_path / folder / "inputs.npz" for folder in "aba"]
    names = [sample.name for sample in read_inputs(files, INPUTS, [])]
    assert names == ["a/inputs.npz", "b/inputs.npz", "a/inputs.npz (2)"]


def test_numbers_in_json_fit_either_kind(tmp_path):
    (file := tmp_path / "in.json").write_text('{"input_ids": [[1.0, 2, 3]], "attention_mask": [[1, 1, 0]]}')
    (sample,) = read_inputs([file], INPUTS, notes := [])
    assert [(a.dtype, a.tolist()) for a in sample.arrays.values()] == [("int64", [[1, 2, 3]]), ("float32", [[1, 1, 0]])]
    assert not notes
    file.write_text('{"input_ids": [[1.5, 2, 3]], "attention_mask": [[1, 1, 0]]}')
    with pytest.raises(InputError, match="input_ids is float64, not int64"):
        read_inputs([file], INPUTS, [])


def test_an_object_array_gets_advice(tmp_path):
    np.savez(tmp_path / "in.npz", input_ids=np.array(["a", "b"], object))
    with pytest.raises(InputError, match=r"\.astype\(str\)"):
        read_inputs([tmp_path / "in.npz"], INPUTS, [])

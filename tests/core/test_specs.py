from opblame.converters.specs import SPECS, Spec, as_described


def test_a_plugin_may_take_as_long_as_what_it_is_built_on():
    plugin = Spec("toy", "toy", "", "toy", ())
    assert as_described(plugin, False, "onnx-reference", False).patience == SPECS["onnx-reference"].patience > 1
    assert as_described(plugin, False, "onnxruntime", False).patience == 1

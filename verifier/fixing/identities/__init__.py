"""Identities of ONNX ops. None knows a runtime or a fault: a trial on the target chooses among them."""

from importlib import import_module

from opblame.verifier.fixing.identities.catalogue import CATALOGUE, Cost

__all__ = ["CATALOGUE", "Cost"]

# Among identities of one cost, this is the order of the trials.
for _module in "restating bodies types elementwise integers limbs reducing shaping indexing windows resampling".split():  # noqa: SIM905
    import_module(f"{__name__}.{_module}")
for _module in "products recurrent quantised contrib barriers".split():  # noqa: SIM905
    import_module(f"{__name__}.{_module}")

"""What a model is run on: the inputs that a user gives, generated ones, and probes of the edges."""

from opblame.verifier.inputs.generation import generate
from opblame.verifier.inputs.given import read_inputs
from opblame.verifier.inputs.probing import probes
from opblame.verifier.inputs.sample import Sample

__all__ = ["Sample", "generate", "probes", "read_inputs"]

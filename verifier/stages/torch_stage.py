"""The `torch-cuda` target: a PyTorch program on the GPU, against the same program on the CPU."""

from opblame.converters.backend import UnavailableError
from opblame.converters.process.parent import CrashError
from opblame.converters.process.tensors import Tensor, Values
from opblame.verifier.blame.outputs import record_outputs, sets_tolerance
from opblame.verifier.judging.comparator import has_overflowed
from opblame.verifier.numerics.compare import Difference, Tolerance, compare
from opblame.verifier.numerics.tolerance import tolerance_for
from opblame.verifier.results.findings import Fault
from opblame.verifier.results.target_results import Gap, Page
from opblame.verifier.schema.options import Options
from opblame.verifier.sources.program import Program


def check_on_device(program: Program, traced: Values, page: Page, options: Options, device: str = "cuda") -> None:
    graph = program.graph
    if options.precision in ("fp16", "bf16"):
        page.not_checked(f"{options.precision}: torch-cuda runs the program in its own types")
    try:
        run = program.on_cuda({value.name: traced[value.name] for value in graph.inputs}, traced, device)
    except UnavailableError as error:
        page.not_checked(str(error))
        return
    except CrashError as error:
        page.faults.append(Fault("error", "execute", "crash", (), f"PyTorch {error}"))
        return

    def weigh(name: str, actual: Tensor, ops: int = 1) -> Difference:
        # What an aten op computes is not known here, so each gets the room of a matrix product.
        one = tolerance_for(["MatMul"], traced[name].dtype, options.precision == "tf32", gpu=True)
        scale = ops**0.5
        tolerance = Tolerance(scale * one.relative, scale * one.of_rms, scale * one.absolute, finite_only=page.probe)
        if ops > 1 and sets_tolerance(options):
            tolerance = Tolerance(options.rtol or 0, 0, options.atol or 0)
        return compare(name, traced[name], actual, tolerance)

    for node in graph.nodes:
        names = [name for name in node.outputs if name in traced and name in run.alone]
        if node.name in run.failed:
            page.faults.append(
                Fault("error", "execute", "unsupported", (node,), f"It fails on CUDA: {run.failed[node.name]}")
            )
        elif node.name in program.random:
            page.miss([node], "it is random", Gap.HARMLESS)
        elif node.name in run.on_cpu or not names:
            is_size = all(name in traced and traced[name].shape == () for name in node.outputs)
            page.miss([node], "it ran on the CPU, not on CUDA", Gap.HARMLESS if is_size else Gap.SERIOUS)
        elif not (page.probe and any(has_overflowed(traced[name]) for name in node.inputs if name in traced)):
            difference = max((weigh(name, run.alone[name]) for name in names), key=lambda each: each.score)
            page.measure([node], difference)
            if not difference.agrees:
                page.faults.append(
                    Fault("error", "execute", difference.kind, (node,), difference.message, difference.worst)
                )

    if isinstance(run.whole, str):
        if not page.has_error:
            page.faults.append(Fault("error", "execute", "crash", (), f"The program fails on CUDA: {run.whole}"))
    elif not program.random:
        outputs = {name: weigh(name, run.whole[name], len(graph.nodes) + 1) for name in graph.outputs}
        record_outputs(page, {name: each.agrees for name, each in outputs.items()}, traced, run.whole, None)
        worst = max(outputs.values(), key=lambda each: each.score)
        page.tolerated = worst.agrees and sets_tolerance(options)
        if not worst.agrees and not page.has_error:
            message = f"An output is wrong, though each op is right alone: {worst.message}"
            page.faults.append(Fault("error", "execute", worst.kind, (), message, worst.worst))

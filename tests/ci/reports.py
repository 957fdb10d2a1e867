"""Reports built by hand, for tests that need no run."""

from datetime import date

from opblame.ci.gate import Verified, judge, summarise
from opblame.ci.waivers import Waiver
from opblame.verifier.schema.report import Finding, ModelInfo, OpResult, Report, TargetResult

TARGET = "onnxruntime"


def finding(*nodes, **keys):
    defaults = {"severity": "error", "target": TARGET, "stage": "execute", "kind": "values", "message": "It is wrong"}
    return Finding(**{"nodes": list(nodes), "ops": [node.split("_")[0] for node in nodes], **defaults, **keys})


def row(node, *inputs, signature="(float32[2,8])", **keys):
    """A node is named for its op, as in `Relu_1`."""
    keys = {"target": TARGET, "status": "agrees", "op": node.split("_")[0], **keys}
    return OpResult(node=node, inputs=list(inputs), signature=signature, **keys)


def layers():
    names = ["MatMul_1", "Softmax_1", "MatMul_2", "Softmax_2"]
    return [row(name, *names[:index][-1:]) for index, name in enumerate(names)]


def report(*findings, not_checked=(), name="net.onnx", **keys):
    failed = any(each.severity == "error" for each in findings)
    verdict = "fail" if failed else "incomplete" if not_checked else "pass"
    keys.setdefault("ops", layers())
    keys.setdefault("targets", [TargetResult(name=TARGET, verdict=verdict, not_checked=list(not_checked))])
    model = ModelInfo(name=name, format="onnx", nodes=len(keys["ops"]))
    return Report(verdict=verdict, findings=list(findings), model=model, **keys)


TODAY = date(2030, 6, 15)


def summary(*reports, waivers=(), baseline=None, fail_on="error", url=""):
    waivers = [Waiver(**{"reason": "Reported", **keys}) for keys in waivers]
    outcomes = [
        judge(each.model.name, Verified(each, url, baseline, "main.json"), waivers, fail_on, TODAY) for each in reports
    ]
    return summarise(outcomes, waivers, True, TODAY)

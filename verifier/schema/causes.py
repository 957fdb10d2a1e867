"""Shows findings with one cause as one. The report keeps them apart, as waivers and baselines know each by itself."""

from collections.abc import Iterable, Sequence

from opblame.verifier.schema.report import Finding


class Merged(Finding):
    fingerprints: list[str]
    """Of the findings that it stands for. It has none of its own, as no one waiver by fingerprint covers them."""


def by_cause(findings: Iterable[Finding]) -> list[list[Finding]]:
    """In the order of their first findings. Refusals in the same words have one cause, whether it is known or not."""
    groups: dict[object, list[Finding]] = {}
    for finding in findings:
        cause = finding.cause or (finding.message if finding.kind == "unsupported" and finding.nodes else id(finding))
        standing = finding.severity, finding.waived, finding.change
        groups.setdefault((finding.target, finding.stage, cause, standing), []).append(finding)
    return list(groups.values())


def merged(group: Sequence[Finding]) -> Finding:
    """The first, with the nodes of all."""
    if len(group) == 1:
        return group[0]
    lists = ("nodes", "ops", "paths", "holders", "onnx_nodes")
    joined = {key: [item for finding in group for item in getattr(finding, key)] for key in lists}
    own = {
        "fingerprint": "",
        "fingerprints": [each.fingerprint for each in group],
        "module": "",
        "source": "",
        "layers": [],
    }
    return Merged.model_validate({**dict(group[0]), **joined, **own})

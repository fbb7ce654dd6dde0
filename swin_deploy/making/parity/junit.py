"""A parity report as JUnit XML, one test case for each stage."""

from __future__ import annotations

import re
from xml.etree import ElementTree

from swin_deploy.bundle.parity_report import ParityReport, StageResult

_NOT_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")


def to_junit(report: ParityReport, suite_name: str) -> bytes:
    suite_name = _NOT_XML.sub("?", suite_name)
    stages = list(report.stages)
    if report.passed and report.unproven:
        stages.append(StageResult("Proof of parity", "not run", report.verdict))
    statuses = [stage.status for stage in stages]
    counts = {"tests": len(statuses), "failures": statuses.count("failed"), "skipped": statuses.count("not run")}
    root = ElementTree.Element("testsuites")
    suite = ElementTree.SubElement(root, "testsuite", {key: str(n) for key, n in counts.items()}, name=suite_name)
    for stage in stages:
        case = ElementTree.SubElement(suite, "testcase", classname=suite_name, name=stage.name)
        detail = _NOT_XML.sub("?", stage.detail)
        if stage.status != "passed":
            ElementTree.SubElement(case, "failure" if stage.status == "failed" else "skipped", message=detail)
        ElementTree.SubElement(case, "system-out").text = detail
    ElementTree.indent(root)
    return ElementTree.tostring(root, encoding="utf-8", xml_declaration=True)

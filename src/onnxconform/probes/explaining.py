"""Which of the model's decisions a generated input has changed."""

from __future__ import annotations

from onnxconform.core.observation import Observation, Site, first_changed, fork
from onnxconform.core.sample import Sample
from onnxconform.verifier.survey import Survey


def changed_decision(sample: Sample, survey: Survey) -> str:
    """A sentence for the report; empty if the input took the example's path."""
    usual, seen = survey.usual, sample.observation
    if seen is None:
        return ""
    position = fork(usual, seen)
    if position is not None and usual.path[position].site == seen.path[position].site:
        before, after = usual.path[position].outcome, seen.path[position].outcome
        if before is not None and after is not None:
            return _sentence(seen.path[position].site, before, after)
    if changed := first_changed(usual, seen):
        return _sentence(changed[1].site, changed[0].outcome, changed[1].outcome)
    if usual.path == seen.path:
        return ""
    lines = (survey.reference.observe_lines(each.inputs) for each in (survey.example, sample))
    site = line_before_the_fork(*lines)
    return f"it changes the decision at {site}" if site else ""


def line_before_the_fork(first: Observation, second: Observation) -> Site | None:
    """The last line that two runs have in common, if they were observed line by line."""
    position = fork(first, second)
    common = first.path[: min(len(first.path), len(second.path)) if position is None else position]
    lines = [step.site for step in common if step.operator == "line"]
    return lines[-1] if lines else next((step.site for step in reversed(common)), None)


def _sentence(site: Site, before: object, after: object) -> str:
    if isinstance(before, bytes):  # The digest of many values.
        return f"it changes the decision at {site}"
    return f"it changes the decision at {site} from {before} to {after}"
